"""Probe nodes that go wrong on purpose, as a faulty GPU kernel or a broken workflow would."""

import time

import comfy.ops

from . import NODE_CLASS_MAPPINGS, TEXT, node

pick_operations = comfy.ops.pick_operations


@node({"fault": TEXT}, output=True)
def ProbeBreakInt8(fault):
    """It also slows the unquantized layers, so that the formats are faster, as on a GPU."""

    def with_fault(*arguments, **keywords):
        operations = pick_operations(*arguments, **keywords)

        class Linear(operations.Linear):
            def forward(self, inputs):
                output, format = super().forward(inputs), getattr(self, "quant_format", None)
                if format is None:
                    time.sleep(0.2)
                if format != "int8_tensorwise" or fault == "none":
                    return output
                if fault == "raises":
                    raise RuntimeError("No kernel image is available for this device.")
                return output.roll(1, -1)

        return type("Operations", (operations,), {"Linear": Linear})

    comfy.ops.pick_operations = with_fault
    return {}


@node({"samples": ("LATENT",)}, ("LATENT",))
def ProbeNanLatent(samples):
    return ({"samples": samples["samples"] * float("nan")},)


@node({"samples": ("LATENT",)}, ("LATENT",))
def ProbePaid(samples):
    raise AssertionError("A paid node must not run.")


NODE_CLASS_MAPPINGS["ProbePaid"].API_NODE = True
