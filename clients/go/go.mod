module lorakeet

go 1.21
