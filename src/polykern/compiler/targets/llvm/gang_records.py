"""Emits a gang's accesses to the fields of records, which it moves in rows."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.interleaving import Records, leave_no_gap, rows_of
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.gang_memory import SHUFFLED_BITS
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.transposing import Transposer
from polykern.compiler.targets.llvm.vectors import Vectors, each
from polykern.native.builder import FALSE


class RecordEmitter(GangEmitter):
    def __init__(self, machine: Machine, lanes: Lanes, vectors: Vectors, records: Records) -> None:
        super().__init__(machine, lanes, vectors)
        self._records = records

    def instruction(self, value: ir.Value) -> None:
        if stores := self._records.stores.get(value):
            if value.serial == max(store.serial for store in stores):
                self._store_together(stores)
        elif (loads := self._records.loads.get(value)) and self._can_transpose(value):
            if value.serial == min(load.serial for load in loads):
                at, skipped = self.addresses(value), loads.index(value)
                fields = Transposer(self.vectors).gather(at, skipped, len(loads))
                for load, field in zip(loads, fields, strict=True):
                    self.define(load, field)
        else:
            super().instruction(value)

    def _can_transpose(self, access: ir.Value) -> bool:
        return bool(self.vectors.gang.width * access.data.type.bits >= SHUFFLED_BITS)

    def _store_together(self, stores: Sequence[ir.Value]) -> None:
        is_contiguous = leave_no_gap(stores, self.lanes)
        for row in [stores] if is_contiguous else rows_of(stores):
            places = list(map(self.addresses, row))
            fields = [each(self.to_memory, self.operand(store.args[1])) for store in row]
            is_whole = is_contiguous or (len(row) > 1 and self._can_transpose(row[0]))
            for is_full in self.f.if_else(self.vectors.is_full if is_whole else FALSE, likely=True):
                if not is_full:
                    for at, values in zip(places, fields, strict=True):
                        (self.memory.store_each_running if is_whole else self.memory.store)(at, values)
                elif is_contiguous:
                    self.memory.store_interleaved(places[0], fields)
                else:
                    Transposer(self.vectors).scatter(places[0], fields)
