"""A `match` statement is read as a chain of `if` statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import TypeAlias

from polykern.compiler.frontend import prelude

Path: TypeAlias = Callable[[], ast.expr]
"""Makes an expression for a part of the subject. No node may stand in two places."""


class Implied(ast.Name):
    """Names an object that the user's code does not, and so cannot hide."""

    object: object


def implied(object: object) -> Implied:
    node = Implied("an implied function", ast.Load())
    node.object = object
    return node


def _call(function: object, *arguments: ast.expr) -> ast.expr:
    return ast.Call(implied(function), list(arguments), [])


def unsupported_part(node: ast.Match) -> ast.AST | None:
    """A pattern that needs a dict or makes a list, or a guard that assigns."""
    for case in node.cases:
        for inner in (*ast.walk(case.pattern), *(ast.walk(case.guard) if case.guard else ())):
            if isinstance(inner, ast.MatchMapping | ast.NamedExpr):
                return inner
            if isinstance(inner, ast.MatchStar) and inner.name:
                return inner
    return None


def as_branches(node: ast.Match) -> list[ast.stmt]:
    """They are kept on the node, so that each reading of it meets the same tree."""
    if "branches" not in vars(node):
        name = f"the subject of line {node.lineno}"
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            rest = [
                _placed(new, case.pattern) for new in _case(case, partial(ast.Name, name, ast.Load()), rest)
            ]
        first = _placed(ast.Assign([ast.Name(name, ast.Store())], node.subject), node.subject)
        vars(node).setdefault("branches", [first, *rest])
    branches: list[ast.stmt] = vars(node)["branches"]
    return branches


def _placed(statement: ast.stmt, like: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(statement, like))


def _case(case: ast.match_case, subject: Path, otherwise: list[ast.stmt]) -> Iterator[ast.stmt]:
    captures = _captures(case.pattern, subject)

    def bindings() -> list[ast.stmt]:
        return [ast.Assign([ast.Name(name, ast.Store())], path()) for name, path in captures.items()]

    test, guard = _test(case.pattern, subject), case.guard
    if guard and captures:
        # The names stay bound if the guard fails. As its parameters, they are surely bound.
        yield ast.If(_test(case.pattern, subject), bindings(), [])
        parameters = ast.arguments([], [ast.arg(name) for name in captures], None, [], [], None, [])
        guard = ast.Call(ast.Lambda(parameters, guard), [path() for path in captures.values()], [])
    yield ast.If(_all([test, guard] if guard else [test]), [*bindings(), *case.body], otherwise)


def _all(tests: Sequence[ast.expr]) -> ast.expr:
    return ast.BoolOp(ast.And(), list(tests)) if tests[1:] else tests[0]


def _test(pattern: ast.pattern, subject: Path) -> ast.expr:
    own: ast.expr
    match pattern:
        case ast.MatchValue(value):
            own = ast.Compare(subject(), [ast.Eq()], [deepcopy(value)])
        case ast.MatchSingleton(constant):
            own = _call(prelude.is_singleton, subject(), ast.Constant(constant))
        case ast.MatchOr(choices):
            own = ast.BoolOp(ast.Or(), [_test(choice, subject) for choice in choices])
        case ast.MatchSequence(items):
            stars = sum(isinstance(item, ast.MatchStar) for item in items)
            own = _call(prelude.is_sequence_of, subject(), *map(ast.Constant, (len(items) - stars, stars)))
        case ast.MatchClass(cls):
            own = _call(isinstance, subject(), deepcopy(cls))
        case _:
            own = ast.Constant(True)
    return _all([own, *(_test(*part) for part in _parts(pattern, subject))])


def _parts(pattern: ast.pattern, subject: Path) -> Iterator[tuple[ast.pattern, Path]]:
    """The patterns within one that must all match, each with its own subject."""

    def item(position: int) -> ast.expr:
        index = ast.Constant(abs(position))
        signed = ast.UnaryOp(ast.USub(), index) if position < 0 else index
        return ast.Subscript(_call(prelude.matched_items, subject()), signed, ast.Load())

    def argument(cls: ast.expr, position: int) -> ast.expr:
        return _call(prelude.matched_argument, subject(), deepcopy(cls), ast.Constant(position))

    def attribute(name: str) -> ast.expr:
        return ast.Attribute(subject(), name, ast.Load())

    match pattern:
        case ast.MatchAs(ast.pattern() as inner):
            yield inner, subject
        case ast.MatchSequence(items):
            for n, each in enumerate(items):
                follows_star = any(isinstance(earlier, ast.MatchStar) for earlier in items[:n])
                yield each, partial(item, n - len(items) * follows_star)
        case ast.MatchClass(cls, positional, names, named):
            yield from ((each, partial(argument, cls, n)) for n, each in enumerate(positional))
            yield from ((each, partial(attribute, name)) for name, each in zip(names, named, strict=True))


def _captures(pattern: ast.pattern, subject: Path) -> dict[str, Path]:
    def either(choices: Sequence[ast.pattern], name: str) -> ast.expr:
        first = _captures(choices[0], subject)[name]()
        return (
            ast.IfExp(_test(choices[0], subject), first, either(choices[1:], name)) if choices[1:] else first
        )

    if isinstance(pattern, ast.MatchOr):
        choices = pattern.patterns
        return {name: partial(either, choices, name) for name in _captures(choices[0], subject)}
    found = {name: path for part in _parts(pattern, subject) for name, path in _captures(*part).items()}
    return found | ({pattern.name: subject} if isinstance(pattern, ast.MatchAs) and pattern.name else {})
