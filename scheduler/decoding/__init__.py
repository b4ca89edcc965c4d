"""What steers a request between its steps: drafts of its next tokens, and masks over them."""
