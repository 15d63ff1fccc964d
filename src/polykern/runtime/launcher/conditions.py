"""The parts of the routine that decide whether compiled code may run: watches, sizes and guards."""

from __future__ import annotations

from polykern.native.builder import I1, I64, PTR, VOID, Function, Module, Value, constant, integer
from polykern.runtime.launcher.code import NULL, Code, Record
from polykern.runtime.launcher.records import (
    Binding,
    Choice,
    Divisor,
    Entry,
    Factor,
    Holder,
    Logic,
    Seen,
    Term,
    Test,
    Verdict,
)
from polykern.spec import MAX_RANK, Word

I128 = integer(128)


def define_is_current(module: Module) -> Function:
    """`bool is_current(entry)`: whether all that was compiled in is still bound."""
    code = Code(module, "is_current", I1, [PTR])
    f = code.f
    with code.record(Entry, f.parameters[0]).each("bindings", Binding) as binding:
        holder, found = binding.pointer("holder"), f.variable(PTR)

        def look_up() -> None:
            found.set(f.call("PyDict_GetItemWithError", PTR, holder, binding.pointer("name")))

        def attribute() -> None:
            found.set(f.call("PyObject_GetAttr", PTR, holder, binding.pointer("name")))
            with f.if_(f.compare("eq", found.get(), NULL), likely=False):
                f.call("PyErr_Clear", VOID)
            f.call("Py_DecRef", VOID, found.get())

        code.switch(
            binding.word("kind"),
            {
                Holder.DICTIONARY: look_up,
                Holder.FIELD: lambda: found.set(code.at(PTR, holder, binding.word("name"))),
                Holder.ATTRIBUTE: attribute,
            },
        )
        code.require_equal(found.get(), binding.pointer("value"))
    return code.finish()


def check_sizes(code: Code, entry: Record, words: Value) -> None:
    """The number of work-items fits in a word, and the local size divides the global one."""
    f, total = code.f, code.element(I64, words, Word.GLOBAL_SIZE)
    for d in range(1, MAX_RANK):
        total, overflowed = f.with_overflow("smul", total, code.element(I64, words, Word.GLOBAL_SIZE + d))
        code.require(f.not_(overflowed))
    with entry.each("divisors", Divisor) as divisor:
        length = code.element(I64, words, divisor.word("word"))
        code.require_equal(f.binary("urem", length, divisor.word("divisor")), 0)


def define_evaluate(module: Module) -> Function:
    """`Verdict evaluate(test, words)`, which is `UNKNOWN` if a product overflows."""
    code = Code(module, "evaluate", I64, [PTR, PTR])
    f = code.f
    test, words = code.record(Test, f.parameters[0]), f.parameters[1]
    logic = test.word("logic")
    with f.if_(f.compare("ne", logic, Logic.SUM)):
        # `ALL` goes on while its parts hold and `ANY` while they fail; each has the number of that verdict.
        with test.each("parts", Test) as part:
            verdict = f.call(f, I64, part.address, words)
            with f.if_(f.compare("ne", verdict, logic)):
                f.ret(verdict)
        f.ret(logic)
    total = f.variable(I128, f.load(I128, test.place("constant_low"), align=8))
    with test.each("terms", Term) as term:
        product = f.variable(I64, term.word("coefficient"))
        with term.each("factors", Factor) as factor:
            value, overflowed = f.with_overflow(
                "smul", product.get(), code.element(I64, words, factor.word("word"))
            )
            code.require(f.not_(overflowed))
            product.set(value)
        total.set(f.add(total.get(), f.resize(product.get(), I128, signed=True)))
    with f.if_(f.compare("ne", modulus := test.word("modulus"), 0), likely=False):
        low = f.resize(total.get(), I64, signed=True)
        code.require_equal(f.resize(low, I128, signed=True), total.get())
        is_multiple = f.compare("eq", f.binary("srem", low, modulus), 0)
        f.ret(f.resize(f.compare("eq", is_multiple, f.compare("sgt", modulus, 0)), I64, signed=False))
    return code.finish(f.resize(f.compare("sge", total.get(), 0), I64, signed=False), Verdict.UNKNOWN)


def define_choose(module: Module) -> Function:
    """`Choice *choose(entry, words)`: the first variant whose guard holds, or null if Python must decide.

    A guard remembers its last verdict, and where that held tests only the clauses whose words have changed.
    """
    evaluate = define_evaluate(module)
    code = Code(module, "choose", PTR, [PTR, PTR])
    f = code.f
    words = f.parameters[1]
    with code.record(Entry, f.parameters[0]).each("choices", Choice) as choice:
        changed, last = _changes(code, choice, words), choice.word("verdict")
        with f.if_(f.or_(f.compare("ne", changed, 0), f.compare("eq", last, Verdict.UNKNOWN))):
            held, decided = f.compare("eq", last, Verdict.HOLDS), f.block()
            choice.set("verdict", Verdict.HOLDS)
            with choice.each("clauses", Test) as clause:
                affected = f.compare("ne", f.and_(changed, clause.word("depends")), 0)
                with f.if_(f.or_(affected, f.not_(held))):
                    choice.set("verdict", verdict := f.call(evaluate, I64, clause.address, words))
                    f.jump_if(f.compare("ne", verdict, Verdict.HOLDS), decided)
            f.start(decided)
        with f.if_(f.compare("ne", choice.word("verdict"), Verdict.FAILS), likely=True):
            code.require_equal(choice.word("verdict"), Verdict.HOLDS)
            code.require(choice.is_set("submit"))
            f.ret(choice.address)
    return code.finish(NULL, NULL)


def _changes(code: Code, choice: Record, words: Value) -> Value:
    """A bit for each word that differs from the last launch's, as in `Test.depends`."""
    f = code.f
    changed, bit = f.variable(I64, 0), f.variable(I64, 1)
    with choice.each("seen", Seen) as seen:
        value = code.element(I64, words, seen.word("word"))
        with f.if_(f.compare("ne", value, seen.word("value")), likely=False):
            seen.set("value", value)
            changed.set(f.or_(changed.get(), bit.get()))
        bit.set(f.intrinsic("fshl", bit.get(), bit.get(), constant(I64, 1)))
    return changed.get()
