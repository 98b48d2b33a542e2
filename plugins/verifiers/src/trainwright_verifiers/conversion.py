"""Rewrites a family's plain-Python job as a native verifiers environment, which keeps the job's own functions."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainwright import Tool, TrainwrightError
from trainwright_verifiers.templates import render

_Functions = Mapping[str, ast.FunctionDef | ast.AsyncFunctionDef]

_DEMONSTRATIONS = """
    def demonstrations(self, rng):
        for item in demonstrations(rng):
            yield self.task_of(item) if "prompt" in item else item
"""


def native_source(plain_source: str, tools: Sequence[Callable[..., Any]]) -> str:
    """Return the source of a plain environment.py, followed by a taskset that calls its functions.

    `tools` are the family's. Raises TrainwrightError if the source is not simple enough to be rewritten.
    """
    statements = ast.parse(plain_source).body
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    make_task = functions.get("make_task")
    if not isinstance(make_task, ast.FunctionDef):
        raise TrainwrightError("this family's job cannot be rewritten for verifiers: make_task is not a plain function")
    takes_progress = [argument.arg for argument in make_task.args.args[1:2]] == ["progress"]
    rewards = [
        _method("@vf.reward", name, "self, trace", "deepcopy(trace.state.item), as_rollout(trace)", functions)
        for name in _rubric_names(statements)
    ]
    return render(
        "converted.py",
        plain_source=plain_source,
        tools="".join(_tool_method(function, functions) for function in tools),
        toolsets="JobTools(vf.ToolsetConfig())" if tools else "",
        rewards="".join(rewards),
        solve=_method("", "solve", "self", "deepcopy(self.data.item)", functions) if "solve" in functions else "",
        make_task="make_task(rng, self.config.progress)" if takes_progress else "make_task(rng)",
        demonstrations=_DEMONSTRATIONS if "demonstrations" in functions else "",
        as_rollout=render("as_rollout.py"),
    )


def parameters_of(tool: Tool, defaults: Mapping[str, str] | None = None) -> str:
    """Return the parameters of a tool's method as source. `defaults` holds the source of the default values."""
    written = ["self"]
    for parameter in tool.parameters:
        default = "" if parameter.required else f" = {(defaults or {}).get(parameter.name, '...')}"
        written.append(f"{parameter.name}: {parameter.type}{default}")
    if any(not parameter.required for parameter in tool.parameters):  # A required parameter may then come last.
        written.insert(1, "*")
    return ", ".join(written)


def _rubric_names(statements: Sequence[ast.stmt]) -> list[str]:
    for statement in reversed(statements):
        match statement:
            case ast.Assign(targets=[ast.Name(id="RUBRIC")], value=ast.List(elts=names) | ast.Tuple(elts=names)):
                if all(isinstance(name, ast.Name) for name in names):
                    return [ast.unparse(name) for name in names]
                raise TrainwrightError("this family's job cannot be rewritten for verifiers: RUBRIC must list names")
    return []


def _tool_method(function: Callable[..., Any], functions: _Functions) -> str:
    tool, own = Tool.of(function), inspect.signature(function).parameters
    arguments = ["self.state.item"] if len(own) > len(tool.parameters) else []
    arguments += [f"{parameter.name}={parameter.name}" for parameter in tool.parameters]
    parameters = parameters_of(tool, {name: repr(parameter.default) for name, parameter in own.items()})
    return _method("@vf.tool", tool.name, parameters, ", ".join(arguments), functions, tool.description)


def _method(decorator: str, name: str, parameters: str, arguments: str, functions: _Functions, doc: str = "") -> str:
    """Return the source of a method that calls the plain function of the same name."""
    call = f"{name}({arguments})"
    if isinstance(functions.get(name), ast.AsyncFunctionDef):
        call = f"await {call}"
    if decorator == "@vf.tool":  # MCP would write a list or a dict differently from the evaluation's own tools.
        call = f"as_reply({call})"
    lines = [decorator, f"async def {name}({parameters}):", doc and f"    {doc!r}", f"    return {call}"]
    return "\n" + "".join(f"    {line}\n" for line in lines if line)
