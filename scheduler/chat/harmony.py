"""gpt-oss's format. A reply is several messages, each with a header that names its channel and perhaps its recipient:

<|channel|>analysis<|message|>A thought.<|end|><|start|>assistant<|channel|>final<|message|>An answer.<|return|>
 to=functions.f<|channel|>commentary json<|message|>{"x": "a"}<|call|>
"""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

NEXT_MESSAGE = f"{END}{START}assistant"
RECIPIENT = "to="
FUNCTIONS = "functions."
ANALYSIS = "analysis"
