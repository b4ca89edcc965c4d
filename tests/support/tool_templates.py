"""Short model-written chat templates, one for each format of calls, and tokenizers for them."""

import tokenizers

from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Qwen's markers are ordinary added tokens, and the other families' are special ones.
ORDINARY_MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SPECIAL_MARKERS = [
    *["<|python_tag|>", "<|eom_id|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>"],
    *["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"],
    *["<|tool_call_start|>", "<|tool_call_end|>"],
]

OUTLINE = """
{%- macro gemma(value) -%}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping -%}
        {{ "{" -}}
        {% for key, item in value | dictsort %}{{ key }}:{{ gemma(item) }}{{ "," if not loop.last }}{% endfor %}}
    {%- elif value is sequence %}[{% for item in value %}{{ gemma(item) }}{{ "," if not loop.last }}{% endfor %}]
    {%- else %}{{ value | tojson }}
    {%- endif -%}
{%- endmacro -%}
{{- bos_token -}}
{%- if tools %}{{ "<|turn|>tools\\n" + tools | tojson + eos_token }}{% endif -%}
{%- for message in messages -%}
    {{- "<|turn|>" + message.role + "\\n" -}}
    {%- if message.reasoning_content %}THOUGHT{% endif -%}
    {{- message.tool_call_id ~ ": " if message.tool_call_id -}}
    {{- message.content -}}
    {%- for call in message.tool_calls | map(attribute="function") %}CALL{% endfor -%}
    {{- eos_token -}}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|turn|>assistant\\n" }}OPENING{% endif -%}
"""
THINK = '{{ "<think>\\n" + message.reasoning_content + "\\n</think>\\n\\n" }}'
NEW_LINE = '{{ "\\n" if message.content or not loop.first }}'
AS_JSON = '{{ {"name": call.name, "arguments": call.arguments} | tojson }}'


def template(call, thought="", opening=""):
    return OUTLINE.replace("THOUGHT", thought).replace("OPENING", opening).replace("CALL{%", call + "{%")


def _in_a_list(opener, call, closer=""):
    return f'{{{{ "{opener}[" if loop.first else ", " }}}}{call}{{{{ "]{closer}" if loop.last }}}}'


TEMPLATES = {
    "hermes": template(
        NEW_LINE + '{{ "<tool_call>\\n" }}' + AS_JSON + '{{ "\\n</tool_call>" }}',
        THINK,
        opening='{{ "<think>\\n\\n</think>\\n\\n" if enable_thinking is false }}',
    ),
    "qwen3.5": template(
        NEW_LINE + '{{ "<tool_call>\\n<function=" + call.name + ">\\n" }}{% for key, value in call.arguments.items() %}'
        '{{ "<parameter=" + key + ">\\n" }}{{ value if value is string else value | tojson }}{{ "\\n</parameter>\\n" }}'
        '{% endfor %}{{ "</function>\\n</tool_call>" }}',
        THINK,
        opening='{{ "<think>\\n\\n</think>\\n\\n" if enable_thinking is false else "<think>\\n" }}',
    ),
    "llama3": template('{{ {"name": call.name, "parameters": call.arguments} | tojson }}'),
    "mistral": template(
        "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
        "[THINK]{{ message.reasoning_content }}[/THINK]",
    ),
    "mistral-array": template(_in_a_list("[TOOL_CALLS] ", AS_JSON)),
    "granite": template(_in_a_list("<|tool_call|>", AS_JSON)),
    "gemma4": template(
        "<|tool_call>call:{{ call.name }}{{ gemma(call.arguments) }}<tool_call|>",
        '{{ "<|channel>thought\\n" + message.reasoning_content + "\\n<channel|>" }}',
    ),
    "lfm2": template(
        _in_a_list(
            "<|tool_call_start|>",
            "{{ call.name }}({% for key, value in call.arguments.items() %}"
            '{{ "%s=%r" | format(key, value) }}{{ ", " if not loop.last }}{% endfor %})',
            "<|tool_call_end|>",
        ),
        THINK,
    ),
}
THINKERS = ["hermes", "qwen3.5", "mistral", "gemma4", "lfm2"]


def with_markers():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in ORDINARY_MARKERS])
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    return tokenizer


# An adapter may teach a format to a model whose vocabulary has none of its markers.
ORACLES = {"tokens": with_markers(), "spelled": tiny.make_tokenizer()}
VOCABULARIES = {
    markers: Vocabulary(tokenizers.Tokenizer.from_str(oracle.backend_tokenizer.to_str()))
    for markers, oracle in ORACLES.items()
}


def served(chat_template, markers="tokens", format_file=None):
    chat_format = ChatFormat(chat_template, SPECIAL_TOKENS).for_adapter(None, {}, format_file=format_file)
    return Tokenizer(VOCABULARIES[markers], frozenset([tiny.EOS]), chat_format)
