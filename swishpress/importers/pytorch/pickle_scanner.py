"""Scan a pickle's opcodes, without executing any, for what torch's weights-only loader must be prepared for."""

import pickletools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from torch._utils import IMPORT_MAPPING, NAME_MAPPING

from swishpress.api.errors import Code, SwishpressError

# The name of a function that maps a legacy persistent id, ("module", class, source file, source code), to the class.
LEGACY_CLASS_LOADER = "swishpress.load_legacy_class"
# The opcodes that add items to an object, with the container type that they require.
_CONTAINER_OPCODES = {"APPEND": list, "APPENDS": list, "SETITEM": OrderedDict, "SETITEMS": OrderedDict}
# These push their first operand, or an instance of that class.
_FIRST_OPERAND_OPCODES = {"REDUCE", "NEWOBJ", "BUILD", *_CONTAINER_OPCODES}


@dataclass
class PickleScanner:
    """Simulates the unpickler's stack with placeholders.

    A class or its instance is {"class": name}, a tuple is (byte span, items), and a string is itself.
    """

    # Each class or function that the pickle names, with the container type that its instances are filled as.
    global_names: dict[str, type | None] = field(default_factory=dict)
    # (start, end, new bytes) for each change that converts a pickle from before torch 1.6 to the current format.
    patches: list[tuple[int, int, bytes]] = field(default_factory=list)
    # The class of each storage in such a pickle, by key.
    storage_classes: dict[str, str] = field(default_factory=dict)

    def scan_stream(self, stream: Any) -> "PickleScanner":
        """Consume one pickle from `stream`, and return this scanner."""
        stack: list[Any] = []
        # The stack depth and byte offset of each open MARK.
        marks: list[tuple[int, int]] = []
        memo: dict[object, Any] = {}
        for opcode, argument, position in pickletools.genops(stream):
            offset = position or 0
            if opcode.name == "PROTO" and argument != 2:
                raise SwishpressError(
                    Code.UNSUPPORTED_MODEL,
                    f"The file uses pickle protocol {argument}, which cannot be read safely. "
                    "Save it with torch.save(model.state_dict(), path), without pickle_protocol.",
                )
            if opcode.name == "MARK":
                marks.append((len(stack), offset))
                continue
            if opcode.name.endswith("PUT"):
                memo[argument] = stack[-1]
                continue
            if pickletools.markobject in opcode.stack_before:
                mark_depth, start_offset = marks.pop()
                depth = mark_depth - opcode.stack_before.index(pickletools.markobject)
            else:
                start_offset = offset
                depth = len(stack) - len(opcode.stack_before)
            operands = stack[depth:]
            del stack[depth:]
            result = self._simulate_opcode(opcode.name, argument, operands, (start_offset, offset), memo)
            stack += [result] * len(opcode.stack_after)
        return self

    def _simulate_opcode(
        self, opcode: str, argument: Any, operands: list[Any], span: tuple[int, int], memo: dict[object, Any]
    ) -> Any:
        """Return the placeholder that `opcode` pushes. `span` runs from its MARK, if it has one, to its own offset."""
        match opcode, operands:
            case "GLOBAL", _:
                # Protocol 2 writes Python 2's names, which the loader translates.
                module, _, name = str(argument).partition(" ")
                qualified_name = ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))
                self.global_names.setdefault(qualified_name, None)
                return {"class": qualified_name}
            case "TUPLE", _:
                return span, operands
            case "BINPERSID", [((tuple_start, _), ["module", class_placeholder, _, _])]:
                # torch's loader rejects a class with its source code. Patch it to GLOBAL, the tuple, and REDUCE.
                global_opcode = b"c" + LEGACY_CLASS_LOADER.replace(".", "\n").encode() + b"\n"
                self.patches.append((tuple_start, tuple_start, global_opcode))
                self.patches.append((span[1], span[1] + 1, b"R"))
                self.global_names[LEGACY_CLASS_LOADER] = None
                return class_placeholder
            case "BINPERSID", [((_, tuple_end), ["storage", {"class": class_name}, key, _, _, None])]:
                # Remove the last item, a one-byte None that the legacy format reserved for storage views.
                self.patches.append((tuple_end - 1, tuple_end, b""))
                self.storage_classes[key] = class_name
            case _, [{"class": class_name}, *_] if opcode in _CONTAINER_OPCODES:
                self.global_names[class_name] = _CONTAINER_OPCODES[opcode]
        if opcode in _FIRST_OPERAND_OPCODES:
            return operands[0]
        return memo[argument] if opcode.endswith("GET") else argument

    def apply_patches(self, content: Any, start: int, end: int) -> bytes:
        """Return `content[start:end]` with the patches applied."""
        parts = []
        offset = start
        for patch_start, patch_end, replacement in sorted(self.patches):
            parts += [content[offset:patch_start], replacement]
            offset = patch_end
        return b"".join([*parts, content[offset:end]])
