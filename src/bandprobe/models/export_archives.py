"""A torch.export archive, cut down to raw tensors and a graph of PyTorch's own operators.

`torch.export.load` unpickles sample inputs and some weights, evaluates guards and size expressions, imports and calls
what the graph names, pastes names into Python source, and loads compiled libraries. None of these is left in.
"""

import ast
import io
import json
import re
import zipfile
from typing import Any

from bandprobe.core.errors import InputError, quoted

GRAPH = "models/model.json"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|data/(weights/weight|constants/tensor)_\d+", re.ASCII
)
_NAME = re.compile(r"[\w.+-]*", re.ASCII)
_TARGET = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed)\.(?!(save|from_file)\.)(__i?(and|or|xor)__|(?!__)\w+)\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|torch\.sym_(int|float|ite|max|min|not|sqrt)|math\.(trunc|floor|ceil)"
    r"|_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_)",
    re.ASCII,
)
_SIZE_FUNCTIONS = {
    "Symbol", "Integer", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Mod", "PythonMod", "FloorDiv", "CeilDiv",
    "IntTrueDiv", "FloatTrueDiv", "ToFloat", "TruncToInt", "FloorToInt", "CeilToInt", "PowByNatural", "And", "Or",
    "Not", "Equality", "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan", "true", "false",
}  # fmt: skip
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict")


def reduced(content: bytes) -> bytes:
    """A new archive of only those members that are known to be inert."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(out := io.BytesIO(), "w") as kept:
        members = {name.split("/", 1)[-1]: name for name in archive.namelist()}
        if not members.keys() >= {GRAPH, *_TABLES}:
            raise _refusal("compiled code, or weights pickled by an older PyTorch")
        for name, member in members.items():
            if name in (GRAPH, *_TABLES):
                kept.writestr(zipfile.ZipInfo(f"model/{name}"), json.dumps(_inert(json.loads(archive.read(member)))))
            elif _RAW.fullmatch(name):
                kept.writestr(zipfile.ZipInfo(f"model/{name}"), archive.read(member))
        kept.writestr(zipfile.ZipInfo("model/data/sample_inputs/model.pt"), b"")
    return out.getvalue()


def has_guards(content: bytes) -> bool:
    """Whether the graph holds for only some of the sizes that it declares, by conditions that `reduced` drops."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        graph = next(name for name in archive.namelist() if name.split("/", 1)[-1] == GRAPH)
        return bool(json.loads(archive.read(graph)).get("guards_code"))


def _inert(value: Any, key: str = "") -> Any:
    match key, value:
        case "metadata", dict():
            return {}
        case "guards_code", _:
            return []
        case "device" | "as_device", {"type": _}:
            return {"type": "cpu", "index": None}
        case "use_pickle", _ if value is not False:
            raise _refusal("pickled objects")
        case "in_spec" | "out_spec", str():
            version, tree = json.loads(value)
            return json.dumps([version, _plain_tree(tree)])
        case _, dict():
            return {_inert(name): _inert(each, name) for name, each in value.items()}
        case _, list():
            return [_inert(each, key) for each in value]
        case _, str() if not _is_harmless(value, key):
            raise _refusal(quoted(value))
    return value


def _is_harmless(text: str, key: str) -> bool:
    match key:
        case "target" | "as_operator":
            return bool(_TARGET.fullmatch(text))
        case "path_name":
            return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
        case "expr_str":
            return _is_size(ast.parse(text, mode="eval").body)
        case "as_string":  # such as an einsum's equation
            return bool(re.fullmatch(r"[^\"'\\\x00-\x1f]*", text))
    return bool(_NAME.fullmatch(text))


def _is_size(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))], keywords=keywords):
            return name.isalnum() and all(_is_size(each.value) for each in keywords)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return name in _SIZE_FUNCTIONS and all(map(_is_size, arguments))
        case ast.UnaryOp(operand=operand):
            return _is_size(operand)
        case ast.Name(id=name):
            return name in _SIZE_FUNCTIONS
    return isinstance(node, ast.Constant) and isinstance(node.value, int)


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """How inputs or outputs are nested, with a dict for each class that has named fields, as transformers' have."""
    keys = json.loads(tree["context"] or "null")
    named = isinstance(keys, list) and all(isinstance(key, str) and _NAME.fullmatch(key) for key in keys)
    if not named and (keys is not None or tree["type"] not in _CONTAINERS):
        raise _refusal(f"the class {quoted(tree['type'])}")
    children = [_plain_tree(child) for child in tree["children_spec"]]
    return {"type": "builtins.dict" if named else tree["type"], "context": tree["context"], "children_spec": children}


def _refusal(what: str) -> InputError:
    return InputError(
        f"The torch.export file holds {what}, so loading it could run code. If you trust it, return "
        "torch.export.load(FILE).module() from a function of your own: --model FILE.py:FUNCTION."
    )
