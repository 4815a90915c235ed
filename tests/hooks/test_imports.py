"""What `import samestep` patches must not harm a script that has other modules by the same names."""

import subprocess
import sys


def test_other_modules_by_the_patched_names_are_imported_unharmed(tmp_path):
    for name in ("datasets/iterable_dataset", "accelerate/accelerator", "pytorch_lightning/loops"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).with_name("__init__.py").touch()
        (tmp_path / name).with_suffix(".py").write_text("class IterableDataset: pass")
    script = (
        "import samestep, datasets.iterable_dataset, accelerate.accelerator, pytorch_lightning.loops as m; print(m)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert str(tmp_path) in result.stdout, result.stderr
