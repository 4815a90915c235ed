"""What the page compares, and the targets."""

from benchmarks.order_tables import COSTS, FAIRNESS
from benchmarks.ratios import Figure, Row, compare, own

LOADERS = {
    "Parquet, fixed rows": {
        "rows.samestep": "samestep",
        "rows.samestep_workers": "samestep, 2 workers",
        "rows.grain": "Grain",
        "rows.grain_tuned": "Grain, tuned",
        "rows.grain_equal": "Grain, equal shuffle",
        "rows.datasets": "datasets + DataLoader",
        "rows.datasets_tuned": "datasets + DataLoader, tuned",
        "rows.datasets_iter": "datasets' iter(8)",
        "rows.datasets_equal": "datasets, equal shuffle",
        "rows.zephon": "Zephon",
        "rows.zephon_tuned": "Zephon, tuned",
        "rows.floor": "Arrow floor",
        "rows.decoding": "decoding floor",
    },
    "Parquet documents, packed": {
        "documents.samestep": "samestep",
        "documents.best_fit": "samestep, best_fit",
        "documents.datasets": "datasets + DataLoader",
        "documents.datasets_tuned": "datasets + DataLoader, tuned",
        "documents.datasets_equal": "datasets, equal shuffle",
        "documents.zephon_tuned": "Zephon, tuned",
        "documents.floor": "Arrow floor",
    },
    "Raw text, tokenized and packed": {
        "text.samestep": "samestep",
        "text.samestep_workers": "samestep, 2 workers",
        "text.datasets_gigatoken": "datasets + gigatoken",
        "text.datasets_fastokens": "datasets + fastokens",
        "text.datasets": "datasets + transformers",
        "text.floor": "gigatoken floor",
        "text.fastokens_floor": "fastokens floor",
    },
    "Memory-mapped rows": {
        "mapped.samestep": "samestep, datasets.Dataset",
        "megatron_data.samestep": "samestep, Megatron .bin",
        "mapped.litdata": "LitData",
        "mapped.litdata_tokens": "LitData's TokensLoader",
        "mapped.datasets": "datasets + DataLoader",
    },
    "Token files": {
        "tokens.samestep": "samestep",
        "tokens.rows": "samestep, bare tokens in fixed rows",
        "tokens.ended": "samestep, bare tokens cut at an end token",
        "tokens.litdata": "LitData's TokensLoader",
    },
}
_WORK = {case: work for work, cases in LOADERS.items() for case in cases}
_LABEL = {case: label for cases in LOADERS.values() for case, label in cases.items()}


def _speed(ours, theirs, least=None):
    work = _WORK[ours] + _LABEL[ours].removeprefix("samestep")
    return compare(work, ours, theirs, _LABEL[theirs], "rate", least and ("≥", least))


def _resume(work, ours, theirs, against, most):
    return compare(work, f"resume.{ours}", f"resume.{theirs}", against, "seconds", ("≤", most))


def _race(work, race, least=None):
    ours, theirs = (Figure("megatron_data.races", f"{race}: {side}") for side in ("samestep", "megatron"))
    return Row(f"megatron_data.races/{race}", work, ours, "Megatron", theirs, least and ("≥", least), inverse=True)


_PERCENTS = (1, 73, 1000)
_SAMPLING = "sampling on {} ranks, micro-batch 4, per batch"

TARGETS = [
    _speed("rows.samestep", "rows.datasets_equal", 2),
    _speed("rows.samestep", "rows.grain_equal", 2),
    _speed("rows.samestep", "rows.grain_tuned"),
    _speed("rows.samestep", "rows.floor", 0.85),
    _speed("documents.samestep", "documents.datasets_equal", 2),
    _speed("documents.samestep", "documents.floor", 0.75),
    _speed("text.samestep", "text.datasets_gigatoken", 2),
    _speed("text.samestep", "text.datasets_fastokens", 2),
    _speed("text.samestep", "text.floor", 0.75),
    *(
        _speed(ours, theirs, 2)
        for ours in ("mapped.samestep", "megatron_data.samestep")
        for theirs in ("mapped.litdata", "mapped.litdata_tokens")
    ),
    *(_speed(f"tokens.{ours}", "tokens.litdata", 2) for ours in ("samestep", "rows", "ended")),
    compare("Resume at 73% of token files", "tokens.resumed", "tokens.fresh", "fresh start", "seconds", ("≤", 1.5)),
    compare("Chat data, CPU for a pass", "chat.samestep", "chat.trl", "TRL", "cpu_seconds", ("≥", 5), inverse=True),
    compare("Chat data, first batch", "chat.samestep", "chat.trl", "TRL", "first_seconds", ("≥", 20), inverse=True),
    compare("Chat data, peak memory", "chat.samestep", "chat.fifth", "a fifth of the data", "peak_mib", ("≤", 1.25)),
    compare("2 ranks, CPU per sample", "ranks.two", "ranks.one", "1 rank", "sample_us", ("≤", 1.4)),
    Row(
        "ranks.two/rows_read",
        "2 ranks, rows read",
        Figure("ranks.two", "rows_read"),
        "delivered",
        Figure("ranks.two", "samples"),
        ("=", 1),
    ),
    own("Waiting in `next()`, fixed rows", "waiting.rows", "share", ("<", 0.02)),
    own("Waiting in `next()`, fixed rows on 2 ranks", "waiting.two_ranks", "share", ("<", 0.02)),
    own("Waiting in `next()`, documents", "waiting.documents", "share", ("<", 0.02)),
    own("Waiting in `next()`, raw text", "waiting.text", "share", ("<", 0.02)),
    *(_resume(f"Resume at {n:,}% of a pass", f"samestep_{n}", "samestep_0", "fresh start", 1.5) for n in _PERCENTS),
    compare(
        "Shuffled start at 100M samples",
        "megatron_data.samestep_start",
        "megatron_data.sampler_start",
        "Megatron's random sampler",
        "seconds",
        ("≥", 100),
        inverse=True,
    ),
    own("Shuffled start at 100M samples, memory", "megatron_data.samestep_start", "peak_mib", ("<", 50)),
    compare("`prepare`, CPU per sample", "foreign.prepare", "foreign.dataloader", "DataLoader", "sample_us"),
    own("`prepare`, CPU per batch, with the DataLoader's own", "foreign.prepare", "batch_us", ("≤", 150)),
    compare("Distinct files per step", "shuffle.samestep", "shuffle.datasets", "datasets", "files", ("≥", 1)),
    compare(
        "Distinct files per step", "shuffle.samestep", "shuffle.datasets_tuned", "datasets, tuned", "files", ("≥", 1)
    ),
]

INTERFACES = [
    compare("DeepSpeed, CPU per step", "hooks.deepspeed", "hooks.deepspeed_bare", "on a bare Loader", "step_us"),
    compare("Trainer, CPU per step", "hooks.trainer", "hooks.trainer_bare", "on a bare Loader", "step_us"),
    compare("Megatron's iterator, CPU per batch", "megatron_hook.hook", "megatron_hook.bare", "bare Loader", "step_us"),
    *(
        compare(f"`samestep {name}`", f"commands.{name}", "commands.script", "script on a bare Loader", "seconds")
        for name in ("check", "show", "state")
    ),
    own("`samestep plan`: largest error of a size", "estimates.worst", "share", ("≤", 0.03)),
    own("`samestep plan`: longest estimate", "estimates.worst", "seconds"),
    own("`import samestep`, after torch", "commands.import", "seconds", ("<", 0.1)),
    own("`from samestep import Loader`, after torch", "commands.import_loader", "seconds"),
    *(
        compare(work, f"shapes.{name}", f"shapes.{name}_peer", against, "rate")
        for name, work, against in [
            ("tiny", "Tiny rows, 16 tokens", "datasets + DataLoader"),
            ("long", "Long rows, 65,536 tokens", "datasets + DataLoader"),
            ("single", "Micro-batch 1", "datasets + DataLoader"),
            ("object_list", "Python objects, indexed", "DataLoader"),
        ]
    ),
    compare(
        "Python objects, streamed",
        "shapes.object_stream",
        "shapes.object_stream_peer",
        "DataLoader, not shuffled",
        "rate",
        ("≥", 1),
    ),
    *(
        compare(f"Ten times the data, {what}", "shapes.tenfold", "shapes.onefold", "once", key)
        for what, key in [("CPU time", "cpu_seconds"), ("peak memory", "peak_mib"), ("first batch", "first_seconds")]
    ),
    *(
        compare("First batch, fixed rows", "rows.samestep", case, _LABEL[case], "first_seconds")
        for case in ("rows.grain", "rows.datasets", "rows.zephon")
    ),
    *(
        compare("First batch, raw text", "text.samestep", case, _LABEL[case], "first_seconds")
        for case in ("text.datasets_gigatoken", "text.datasets_fastokens")
    ),
    *(
        _race(f"Megatron's {data}, micro-batch {size}, per sample", f"{data}, micro-batch {size}, per sample", least)
        for data in ("GPTDataset", "blend")
        for size, least in [(8, 5), (1, 2)]
    ),
    *(_race(f"Sampling at data-parallel size {n:,}, per batch", _SAMPLING.format(n)) for n in (1, 64, 4096)),
    own("`best_fit`, fill", "documents.best_fit", "fill", ("≥", 0.99)),
    *(
        compare("Memory in the shuffle test", "shuffle.samestep", f"shuffle.{case}", against, "peak_mib")
        for case, against in [("datasets", "datasets"), ("datasets_tuned", "datasets, tuned")]
    ),
]


def _training(theirs, against, least=None, ours="samestep", key="real_rate"):
    work = "Trainer, chat lengths" + {"samestep": "", "samestep_padded": ', `layout="padded"`'}[ours]
    work += {"real_rate": "", "slowest_cpu_rate": ", by the slower rank's CPU time"}[key]
    return compare(work, f"training.{ours}", f"training.{theirs}", against, key, least and ("≥", least))


def _zero_3(work, ours, theirs, against):
    ours, theirs = Figure("training.zero_3", ours), Figure("training.zero_3", theirs)
    return Row(f"training.zero_3/{ours.key}/{theirs.key}", f"ZeRO-3, packed code, {work}", ours, against, theirs)


BALANCING = [
    _training("stock", "stock Trainer", 2),
    _training("group_by_length", "`group_by_length`", 1.15),
    _training("batch_rebalance", "`batch_rebalance`", 1.15),
    _training("padding_free", "TRL's `padding_free`", 1.15),
    _training("packing", "TRL's packing", 0.95),
    _training("stock", "stock Trainer", key="slowest_cpu_rate"),
    _training("stock", "stock Trainer", ours="samestep_padded"),
    _training("batch_rebalance", "`batch_rebalance`", ours="samestep_padded"),
    _zero_3("gain from `balance`", "gain", "predicted_gain", "the cost model"),
    _zero_3("gain by the slower rank's CPU time", "cpu_gain", "predicted_gain", "the cost model"),
    _zero_3("gain from `balance`", "gain", "fitted_gain", "the model fitted to this CPU"),
    own("ZeRO-3, packed code, gain's distance from the cost model", "training.zero_3", "gap_points", ("≤", 5)),
    *(
        own(f"Planning 4,096 samples on 512 ranks, {layout}", "modelled.planning", f"{layout}_ms", ("<", 5))
        for layout in ("flat", "padded", "packed")
    ),
]

MODELLED_DATA = {"chat": "Chat lengths", "code_32k": "Code packed to 32K", "code_128k": "Code packed to 128K"}
MODELLED_RANKS = (8, 64, 512)
MODELLED_PEERS = {"plain_cost": "plain deal", "rebalance_cost": "`batch_rebalance`", "megatron_cost": "Megatron"}


def _modelled(data, ranks):
    ours, bound = (Figure(f"modelled.{data}_{ranks}", key) for key in ("samestep_cost", "bound_cost"))
    return Row(f"{ours.case}/bound", f"{MODELLED_DATA[data]}, {ranks} ranks", ours, "lower bound", bound, ("≤", 1.03))


MODELLED = [_modelled(data, ranks) for data in MODELLED_DATA for ranks in MODELLED_RANKS]

_SLOW_SERVERS = {
    "parquet": "256 small Parquet files on S3",
    "large": "8 large Parquet files on S3",
    "jsonl": "64 JSON Lines files over HTTP",
    "mapped": "256 small Parquet files on S3, with a `map`",
}
REMOTE = [
    *(
        own(f"{work}: {what}", f"remote.{case}", key, ("<", most))
        for case, work in _SLOW_SERVERS.items()
        for what, key, most in [("first batch", "first_seconds", 2), ("waiting", "share", 0.02)]
    ),
    own("One `.jsonl.zst` file, 10% of requests fail: fetched", "remote.failing_zstd", "times_read", ("≤", 1.3)),
    own("One Parquet row group, 10% of requests fail: fetched", "remote.failing_parquet", "times_read", ("≤", 1.3)),
]

ROWS = TARGETS + REMOTE + FAIRNESS + COSTS + INTERFACES + BALANCING + MODELLED
