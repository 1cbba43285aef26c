"""A probe node that breaks the layers of one format, as a faulty GPU kernel would."""

import comfy.ops

from . import TEXT, node

pick_operations = comfy.ops.pick_operations


@node({"fault": TEXT}, output=True)
def ProbeBreakInt8(fault):
    def with_fault(*arguments, **keywords):
        class Operations(pick_operations(*arguments, **keywords)):
            class Linear(pick_operations(*arguments, **keywords).Linear):
                def forward(self, inputs):
                    output = super().forward(inputs)
                    if getattr(self, "quant_format", None) != "int8_tensorwise":
                        return output
                    if fault == "raises":
                        raise RuntimeError("No kernel image is available for this device.")
                    return output.roll(1, -1)

        return Operations

    comfy.ops.pick_operations = pick_operations if fault == "none" else with_fault
    return {}
