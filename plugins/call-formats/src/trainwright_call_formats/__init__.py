"""The tool-call formats of common model families. The default format, `qwen_json`, is part of the core."""

from trainwright import Register, hookimpl
from trainwright_call_formats.gemma import FunctionGemma, Gemma4
from trainwright_call_formats.llama_json import LlamaJson
from trainwright_call_formats.python_calls import Lfm2, Olmo
from trainwright_call_formats.qwen_xml import QwenXml


@hookimpl
def register_call_formats(register: Register) -> None:
    for call_format in (QwenXml, LlamaJson, Gemma4, FunctionGemma, Olmo, Lfm2):
        register(call_format)
