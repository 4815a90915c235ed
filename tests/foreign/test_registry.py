import subprocess
import sys
import zipfile

import pytest

from samestep import AdapterError, BatchLayout, BatchSizeNotFoundError, batch_layout
from samestep.registry import registrations
from samestep.testing import check_sampler

ADAPTER = """
from samestep.foreign import SamplerAdapter, SamplerInfo

class Adapter(SamplerAdapter):
    classes = ({claim!r},)

    def describe(self, sampler):
        return SamplerInfo(batch_size=sampler.width, sharded_over=sampler.world, samples=24, portable={portable})

ADAPTERS = [Adapter()]
"""


class Buckets:
    def __init__(self, rank=0, world=1):
        self.width, self.rank, self.world = 2, rank, world

    def __iter__(self):
        share = 24 // self.world
        return ([i, i + 1] for i in range(self.rank * share, (self.rank + 1) * share, 2))


class Stripes(Buckets):
    def __iter__(self):
        return ([i, i + 1] for i in range(2 * self.rank, 24, 2 * self.world))


def package_files(name, source):
    return {
        f"{name}.py": source,
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.dist-info/entry_points.txt": f"[samestep.adapters]\nbuckets = {name}:ADAPTERS\n",
        f"{name}-1.dist-info/RECORD": "",
    }


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    registrations.cache_clear()
    yield folder
    registrations.cache_clear()
    for module in folder.glob("*.py"):
        sys.modules.pop(module.stem, None)


def unpack(site, name, source=None, claim="Buckets", portable=False):
    for path, text in package_files(name, source or ADAPTER.format(claim=claim, portable=portable)).items():
        (site / path).parent.mkdir(exist_ok=True)
        (site / path).write_text(text)


def test_an_installed_package_adds_an_adapter(site, tmp_path):
    with pytest.raises(BatchSizeNotFoundError):
        batch_layout(Buckets())
    with zipfile.ZipFile(wheel := tmp_path / "outside-1-py3-none-any.whl", "w") as archive:
        for path, text in package_files("outside", ADAPTER.format(claim="Buckets", portable=False)).items():
            archive.writestr(path, text)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", site, wheel], check=True)
    registrations.cache_clear()
    assert batch_layout(Buckets(1, 2)) == BatchLayout(2, sharded_over=2)
    assert batch_layout(type("Subclass", (Buckets,), {})()) == BatchLayout(2)
    check_sampler(Buckets)


def test_the_contract_check_finds_an_order_that_is_not_portable(site):
    unpack(site, "boastful", portable=True)
    with pytest.raises(AssertionError, match="said to be portable"):
        check_sampler(Buckets)


@pytest.mark.parametrize("obstacle", ["granularity=1000", "settings={'ranks': sampler.world}"])
def test_the_contract_check_fails_a_portable_order_whose_states_are_all_refused(site, obstacle):
    unpack(site, "boastful", claim="Stripes", portable=f"True, {obstacle}")
    with pytest.raises(AssertionError, match="no state from within an epoch resumes on another rank count"):
        check_sampler(Stripes, (1, 2))


@pytest.mark.parametrize(
    ("source", "cause"), [("import not_installed", "ModuleNotFoundError"), ("ADAPTERS = [int]", "adapter instances")]
)
def test_a_broken_entry_point_names_its_package(site, source, cause):
    unpack(site, "broken", source)
    with pytest.raises(AdapterError, match=f"package 'broken' is broken.*{cause}"):
        batch_layout(Buckets())


def test_two_equal_claims_name_both_packages(site):
    unpack(site, "first")
    unpack(site, "second")
    with pytest.raises(AdapterError, match=r"(?=.*'first')(?=.*'second').*claim Buckets equally"):
        batch_layout(Buckets())


def test_a_full_name_beats_a_bare_one(site):
    unpack(site, "bare", ADAPTER.format(claim="Buckets", portable=False).replace("sampler.width", "99"))
    unpack(site, "full", claim=f"{Buckets.__module__}.Buckets")
    assert batch_layout(Buckets()) == BatchLayout(2)


def test_the_adapters_import_no_framework():
    script = """
import sys, samestep, torch
assert samestep.batch_layout(torch.utils.data.DataLoader(range(4), 2)).batch_size == 2
print(*sorted({"accelerate", "datasets", "deepspeed", "megatron", "transformers"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "\n"
