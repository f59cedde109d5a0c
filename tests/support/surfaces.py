"""What programs rely on, as flat tables from a name to its facts, and what counts as a break between two of them.

A name is a path, such as `Sandbox.exec > timeout`. Its facts, all optional:

    flow      "in" for what the caller gives, "out" for what it gets
    type      the alternatives; `list/str` is a list of strings, and `="none"` that one value
    required  the caller must give it, or always gets it
    default   what it is when it is not given
    limits    JSON Schema's, such as `maximum`
    fixed     anything else that must stay as it is, such as an argument's position
"""

import ast
import dataclasses
import enum
import functools
import inspect
import json
import sys
import textwrap
import types
import typing

import pydantic

import sandyard
import sandyard.tasks
from sandyard.cli.parser import Flag

BELOW = " > "
ANYTHING = "Any"
_WIDER = {
    "int": {"float"},
    "integer": {"number"},
    "list": {"Sequence", "Collection", "Iterable"},
    "Sequence": {"Collection", "Iterable"},
    "dict": {"Mapping"},
    "Generator": {"Iterator", "Iterable"},
}
_OF_VALUES = {str: {"str", "string"}, int: {"int", "integer"}, bool: {"bool", "boolean"}}
_CEILINGS = "maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"
_FLOORS = "minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"
_LIMITS = *_CEILINGS, *_FLOORS, "pattern", "multipleOf"


def _value(value):
    return "=" + json.dumps(value).replace("/", "\\u002f")


def _is_value(kind):
    return kind.rpartition("/")[2].startswith("=")


def _fits(kind, others):
    def wider(part):
        return {part, *(_OF_VALUES.get(type(json.loads(part[1:])), ()) if part[0] == "=" else _WIDER.get(part, ()))}

    def within(parts, theirs):
        if not theirs or theirs[0] == ANYTHING:
            return True
        return bool(parts) and theirs[0] in wider(parts[0]) and within(parts[1:], theirs[1:])

    return kind in others or any(within(kind.split("/"), other.split("/")) for other in others)


def _changes_to_input(old, new):
    if lost := [kind for kind in old.get("type", ()) if not _fits(kind, new.get("type", ()))]:
        yield f"no longer takes {', '.join(lost)}"
    if new.get("required") and not old.get("required"):
        yield "is now required"
    elif not old.get("required") and old.get("default") != new.get("default"):
        yield f"has the default {new.get('default')}, not {old.get('default')}"
    for name, limit in new.get("limits", {}).items():
        was, kind = old.get("limits", {}).get(name), name.partition(" ")[0]
        if was is None and not _fits(name.rpartition(" ")[2], [each.split("/")[0] for each in old["type"]]):
            continue  # it is on a type that is new
        if was is None or (limit < was if kind in _CEILINGS else limit > was if kind in _FLOORS else limit != was):
            yield f"has a tighter {name}"


def _changes_to_output(old, new):
    before, now = old.get("type", ()), new.get("type", ())
    grows = any(map(_is_value, before))  # a set of values, such as the states, may
    if added := [kind for kind in now if not (_fits(kind, before) or (grows and _is_value(kind)))]:
        yield f"can now be {', '.join(added)}"
    if lost := [kind for kind in before if _is_value(kind) and not _fits(kind, now)]:
        yield f"is never {', '.join(lost)} now"
    if old.get("required") and not new.get("required"):
        yield "can now be missing"


def breaks(old, new):
    """A line for each way in which a program that was written for `old` can fail on `new`."""
    found = []
    for name, facts in old.items():
        parent = name.rpartition(BELOW)[0]
        if name not in new:
            found += [f"{name}: is gone"] * (parent in new or parent not in old)
            continue
        changes = _changes_to_input if facts.get("flow") == "in" else _changes_to_output
        found += [f"{name}: {change}" for change in changes(facts, new[name])]
        for key, was in facts.get("fixed", {}).items():
            if (now := new[name].get("fixed", {}).get(key)) != was:
                found.append(f"{name}: its {key} is {now}, not {was}")
    for name, facts in new.items():
        if name not in old and name.rpartition(BELOW)[0] in old and facts.get("flow") == "in" and facts.get("required"):
            found.append(f"{name}: is new, and required")
    return found


def _alternatives(schema, document, seen):
    if reference := schema.get("$ref"):
        if reference in seen:
            return [({}, seen)]
        target = functools.reduce(dict.get, reference.split("/")[1:], document)
        return _alternatives(target, document, {*seen, reference})
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        shared = {key: schema[key] for key in _LIMITS if key in schema}
        return [(each | shared, by) for choice in choices for each, by in _alternatives(choice, document, seen)]
    if isinstance(schema.get("type"), list):
        return [(schema | {"type": kind}, seen) for kind in schema["type"]]
    return [(schema, seen)]


def _add_schema(table, name, schema, document, flow, required=False, seen=frozenset()):
    facts = table.setdefault(name, {"flow": flow, "type": [], "required": required, "limits": {}})
    facts["required"] &= required
    if isinstance(default := schema.get("default"), dict) and default and flow == "in":  # it may gain keys
        facts["fixed"] = {f"default {key}": value for key, value in default.items()}
    elif "default" in schema:
        facts["default"] = json.dumps(schema["default"], sort_keys=True)
    for each, by in _alternatives(schema, document, seen):
        kind = each.get("type", ANYTHING)
        values = [each["const"]] if "const" in each else each.get("enum")
        facts["type"] += map(_value, values) if values else [kind]
        facts["limits"] |= {f"{key} of {kind}": each[key] for key in _LIMITS if key in each}
        for key, inner in each.get("properties", {}).items():
            _add_schema(table, name + BELOW + key, inner, document, flow, key in each.get("required", ()), by)
        others = [each.get("additionalProperties"), *each.get("patternProperties", {}).values()]
        for label, inner in [("[]", each.get("items")), *(("{}", other) for other in others)]:
            if isinstance(inner, dict):
                _add_schema(table, name + BELOW + label, inner, document, flow, False, by)


def of_schema(name, schema):
    """Of a file that people write."""
    _add_schema(table := {}, name, schema, schema, "in")
    return table


def of_openapi(document):
    table = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            table[route] = {"fixed": {"permission": operation.get("x-permission")}}
            for each in operation.get("parameters", ()):
                name = f"{route}{BELOW}{each['in']} {each['name']}"
                _add_schema(table, name, each.get("schema", {}), document, "in", each.get("required", False))
            if body := operation.get("requestBody"):
                table[name := f"{route}{BELOW}body"] = {"flow": "in", "required": body.get("required", False)}
                for media, content in body["content"].items():
                    _add_schema(table, name + BELOW + media, content.get("schema", {}), document, "in")
            for status, response in operation["responses"].items():
                table[name := route + BELOW + status] = {}
                for media, content in response.get("content", {}).items():
                    _add_schema(table, name + BELOW + media, content.get("schema", {}), document, "out")
    return table


def commands_below(command, path="sandyard"):
    """Yield a command and all its subcommands, each with the words that name it."""
    yield path, command
    for word in command.subcommands:
        yield from commands_below(command.subcommand(word), f"{path} {word}")


def of_command_line(root):
    table = {}
    for name, command in commands_below(root):
        table[name] = {}
        parameters = command.parameters()
        arguments = [each for each in parameters if not each.names]
        for each in parameters:
            kind = each.type.__name__ if each.type in (int, float, bool) else ANYTHING
            bounds = {"minimum": each.spec.minimum, "maximum": each.spec.maximum}
            fixed = {"variable": each.spec.variable, "number": "many" if each.repeats else None}
            facts = {
                "flow": "in",
                "type": [_value(choice) for choice in each.choices] or [kind],
                "required": each.required,
                "default": _default(each.default),
                "limits": {f"{key} of {kind}": limit for key, limit in bounds.items() if limit is not None},
                "fixed": {key: fact for key, fact in fixed.items() if fact},
            }
            if each in arguments:
                table[f"{name}{BELOW}argument {arguments.index(each) + 1}"] = facts
            else:
                facts["fixed"]["form"] = "a switch" if isinstance(each.spec, Flag) else "a flag with a value"
                table |= {name + BELOW + flag: facts for flag in each.names}
    return table


def _default(value):
    return repr(value.value if isinstance(value, enum.Enum) else value)


class _Python:
    """Follows what the modules export to all that it gives out: `box.files`, what `files.list` returns, and so on."""

    def __init__(self, modules):
        self.table, self._done = {}, set()
        self._package = modules[0].__name__.partition(".")[0]
        self._exports = {name: getattr(module, name) for module in modules for name in module.__all__}
        for thing in filter(inspect.isclass, [*self._exports.values()]):  # a client imports these only when asked
            neighbours = vars(inspect.getmodule(thing))
            self._exports |= {name: neighbours[name] for name in ("Stacks", "AsyncStacks") if name in neighbours}
        for module in modules:
            for name in module.__all__:
                self.table[full := f"{module.__name__}.{name}"] = {}
                if inspect.isfunction(thing := getattr(module, name)):
                    self._function(full, thing)
                elif inspect.isclass(thing):
                    self._class(thing)

    def _is_ours(self, thing):
        return inspect.isclass(thing) and thing.__module__.partition(".")[0] == self._package

    def _hints(self, thing):
        return typing.get_type_hints(thing, localns=self._exports)

    def _kinds(self, hint):
        origin, inner = typing.get_origin(hint), typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            return sorted({kind for each in inner for kind in self._kinds(each)})
        if origin is typing.Literal:
            return sorted(map(_value, inner))
        if origin is typing.Annotated:
            return self._kinds(inner[0])
        if origin:
            self._kinds(origin)
            inner = [each for part in inner for each in (part if isinstance(part, list) else [part]) if each is not ...]
            places = [f"{place}/" * (len(inner) > 1) for place in range(len(inner))]
            pairs = zip(places, inner, strict=True)
            found = [f"{origin.__name__}/{place}{kind}" for place, each in pairs for kind in self._kinds(each)]
            return found or [origin.__name__]
        if self._is_ours(hint):
            self._class(hint)
        if hint in (typing.Any, object) or isinstance(hint, typing.TypeVar):
            return [ANYTHING]
        return ["None" if hint in (None, type(None)) else getattr(hint, "__name__", None) or hint.__forward_arg__]

    def _function(self, name, function, bound=False):
        hints = self._hints(inspect.unwrap(function))
        self.table[name] = {"fixed": {"kind": "async" if inspect.iscoroutinefunction(function) else "plain"}}
        self.table[f"{name}{BELOW}return"] = {"flow": "out", "type": self._kinds(hints.get("return", typing.Any))}
        for position, each in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
            hint = hints.get(each.name, typing.Any)
            if typing.get_origin(hint) is typing.Unpack:
                [keys] = typing.get_args(hint)
                for key, inner in self._hints(keys).items():
                    facts = {"flow": "in", "type": self._kinds(inner), "required": key in keys.__required_keys__}
                    self.table[name + BELOW + key] = facts
                continue
            label = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
            self.table[name + BELOW + label] = {
                "flow": "in",
                "type": self._kinds(hint),
                "required": each.default is each.empty and label == each.name,
                "default": None if each.default is each.empty else _default(each.default),
                "fixed": {"position": position} if each.kind <= each.POSITIONAL_OR_KEYWORD else {},
            }

    def _attributes(self, cls):
        """Those that `__init__` sets, with their class where it makes them itself."""
        if not inspect.isfunction(init := vars(cls).get("__init__")) or dataclasses.is_dataclass(cls):
            return
        if init.__module__ != cls.__module__:  # a Protocol's
            return
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    together = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                    pairs = zip(target.elts, node.value.elts, strict=True) if together else [(target, node.value)]
                    for place, value in pairs:
                        if isinstance(place, ast.Attribute) and ast.unparse(place.value) == "self":
                            maker = isinstance(value, ast.Call) and ast.unparse(value.func)
                            made = vars(sys.modules[cls.__module__]).get(maker)
                            yield place.attr, made if inspect.isclass(made) else typing.Any

    def _class(self, cls):
        if cls in self._done:
            return
        self._done.add(cls)
        if origin := getattr(cls, "__pydantic_generic_metadata__", {}).get("origin"):
            self._class(origin)
            return
        name = cls.__name__
        self.table[name] = {}
        if issubclass(cls, enum.Enum):
            self.table |= {f"{name}.{key}": {"fixed": {"value": each.value}} for key, each in cls.__members__.items()}
        if issubclass(cls, BaseException):
            self.table |= {f"{name} is a {base.__name__}": {} for base in cls.__mro__[1:-1]}
        is_data = issubclass(cls, pydantic.BaseModel | BaseException | enum.Enum | tuple)
        ours = [base for base in reversed(cls.__mro__) if self._is_ours(base)]
        fields = {key: hint for base in ours for key, hint in self._attributes(base)}
        if issubclass(cls, pydantic.BaseModel):
            cls.model_rebuild()
            fields |= {key: field.annotation for key, field in cls.model_fields.items()}
        else:
            fields |= self._hints(cls)
        for key, member in {key: member for base in ours for key, member in vars(base).items()}.items():
            function = getattr(member, "__func__", member)
            if key.startswith("_") and not key.endswith("__"):
                continue
            if isinstance(member, property | functools.cached_property):
                fields[key] = self._hints(getattr(member, "fget", None) or member.func).get("return", typing.Any)
            elif is_data or not inspect.isfunction(function):
                continue
            elif not key.startswith("_") or (key == "__init__" and self._is_made_by_callers(cls)):
                self._function(f"{name}.{key}", function, bound=not isinstance(member, staticmethod))
            elif key.strip("_").removeprefix("a") in ("enter", "exit", "iter", "next", "wait"):
                self.table[f"{name}.{key}"] = {}
        for key, hint in fields.items():
            if not key.startswith("_"):
                self.table[f"{name}.{key}"] = {"flow": "out", "type": self._kinds(hint)}

    def _is_made_by_callers(self, cls):
        return cls in self._exports.values() and "transport" not in inspect.signature(cls).parameters


def of_python(*modules):
    return _Python(modules or (sandyard, sandyard.tasks)).table
