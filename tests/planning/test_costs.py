"""A size budget prices each format as its encoder would round the layer."""

from helpers import declaration_of, noise, read, write


def test_an_outlier_does_not_make_int8_look_worse_than_four_bits(tmp_path, run):
    model = {f"blocks.{n}.fc.weight": noise(256, 256, seed=n) for n in range(6)}
    model["blocks.2.fc.weight"][40, 5] = 1.0  # This is 50 standard deviations.
    source, output = write(tmp_path / "m.safetensors", model), tmp_path / "out.safetensors"
    assert run("quantize", source, "--bits", 9, "-o", output)[0] == 0
    formats = {declaration_of(read(output), f"blocks.{n}.fc")["format"] for n in range(6)}
    assert formats == {"int8_tensorwise"}
