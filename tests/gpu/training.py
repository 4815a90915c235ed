"""Checks that train a small Llama on a packed stream, save it, and resume it on the same and on another rank count."""

import os
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from samestep import Loader, Pack
from samestep.transformers import Trainer
from tests.gpu.flash import with_flash
from tests.gpu.job import documents, llama

STEPS, SAVE_AT, STEP_SAMPLES, MICRO_BATCH_SIZE = 4, 2, 8, 2
CHECKPOINT = f"checkpoint-{SAVE_AT}"
PACK = {"seq_length": 32, "method": "best_fit"}


def require_resumes(job, train, name):
    """`train(job, model, folder, checkpoint)` saves in `folder`. With a checkpoint it goes on from there."""

    def run(folder, checkpoint):
        model, seen = llama(job.device, attention_dropout=0.1 * ("FSDP2" not in name)), []
        model.register_forward_hook(
            lambda _, args, batch, output: seen.append((batch["input_ids"].tolist(), output.loss.item())),
            with_kwargs=True,
        )
        torch.use_deterministic_algorithms(True)
        try:
            with mock.patch.dict(os.environ):
                train(job, model, folder, checkpoint)
        finally:
            torch.use_deterministic_algorithms(False)
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
        in_order = [each for micro_step in zip(*job.everyone(seen), strict=True) for each in micro_step]
        return [sample for samples, _ in in_order for sample in samples], [loss for _, loss in in_order]

    home = job.folder / name
    own = home / f"{job.size}-ranks"
    samples, losses = run(own, None)
    assert len(samples) == STEPS * STEP_SAMPLES
    done = SAVE_AT * STEP_SAMPLES
    for saved in sorted(home.glob("*-ranks")):
        resumed_samples, resumed_losses = run(home / "resumed", saved / CHECKPOINT)
        assert resumed_samples == samples[done:], f"other samples after {saved}"
        assert saved != own or resumed_losses == losses[done // MICRO_BATCH_SIZE :], "other losses"


def accumulation(job):
    return STEP_SAMPLES // MICRO_BATCH_SIZE // job.size


def packed_loader(job, **options):
    stream = job.stream("documents", documents)
    return Loader(stream, MICRO_BATCH_SIZE, pack=Pack(**PACK), repeat=True, num_workers=1, pin_memory=True, **options)


def trainer_of(job, model, folder, **options):
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=not job.on_gpu,
        bf16=job.on_gpu,
        max_steps=STEPS,
        save_steps=SAVE_AT,
        per_device_train_batch_size=MICRO_BATCH_SIZE,
        gradient_accumulation_steps=accumulation(job),
        dataloader_num_workers=1,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=job.stream("documents", documents), samestep={"pack": PACK})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainer_resumes(job):
    def train(job, model, folder, checkpoint):
        trainer_of(job, model, folder).train(checkpoint and str(checkpoint))

    require_resumes(job, train, "Trainer")


def trainer_resumes_under_fsdp2(job):
    def train(job, model, folder, checkpoint):
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        trainer_of(job, model, folder, fsdp=True, fsdp_config=config).train(checkpoint and str(checkpoint))

    if job.on_gpu:  # Accelerate shards a model only on an accelerator.
        require_resumes(job, train, "Trainer with FSDP2")


def trainer_predicts_each_row_once(job):
    rows = [{"input_ids": [n] * 4, "labels": [n] * 4} for n in range(23)]
    arguments = transformers.TrainingArguments(str(job.folder / "predict"), use_cpu=not job.on_gpu, disable_tqdm=True)
    model = llama(job.device)
    expected = model(torch.tensor([row["input_ids"] for row in rows], device=job.device)).logits.detach().cpu()
    try:
        predicted = Trainer(model, arguments).predict(rows)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert predicted.label_ids[:, 0].tolist() == list(range(23))
    torch.testing.assert_close(torch.from_numpy(predicted.predictions), expected, atol=1e-3, rtol=1e-3)


def accelerate_resumes(job):
    def train(job, model, folder, checkpoint):
        accelerator = Accelerator(cpu=not job.on_gpu, gradient_accumulation_steps=accumulation(job))
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, packed_loader(job))
        if checkpoint:
            accelerator.load_state(checkpoint)
        for batch in loader:
            assert batch["input_ids"].device.type == job.device.type
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and loader.step == SAVE_AT:
                accelerator.save_state(folder / CHECKPOINT)
            if loader.step == STEPS:
                break
        loader.close()

    require_resumes(job, train, "Accelerate")


def a_plain_loop_resumes_under_fsdp2(job):
    def train(job, model, folder, checkpoint):
        mesh = init_device_mesh(job.device.type, (job.size,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = packed_loader(job, grad_accum_steps=accumulation(job))

        def state():
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), loader=loader)

        if checkpoint:
            dcp.load(loaded := state(), checkpoint_id=checkpoint)
            set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        for batch in loader:
            model(**{name: each.to(job.device, non_blocking=True) for name, each in batch.items()}).loss.backward()
            if loader.position % STEP_SAMPLES == 0:
                optimizer.step()
                optimizer.zero_grad()
                if loader.step == SAVE_AT:
                    dcp.save(state(), checkpoint_id=folder / CHECKPOINT)
                if loader.step == STEPS:
                    break
        loader.close()

    require_resumes(job, train, "FSDP2")


@torch.no_grad()
def documents_stay_apart_in_the_flash_kernel(job):
    def losses(batch, **more):
        logits = model(**batch, **more).logits.float()
        return cross_entropy(logits.flatten(0, 1), batch["labels"].roll(-1, 1).flatten(), reduction="none")

    model = llama(job.device, torch.bfloat16 if job.on_gpu else torch.float32, initializer_range=0.2)
    try:
        accelerator = Accelerator(cpu=not job.on_gpu)
        accelerator.prepare_model(model, evaluation_mode=True)
        with accelerator.prepare(Loader(documents(longest=12), 4, pack=Pack(32))) as loader:
            batch = next(iter(loader))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()[1:]
    parts = zip(*(batch[name].flatten().tensor_split(starts) for name in ("input_ids", "labels")), strict=True)
    alone = torch.cat([losses({"input_ids": ids[None], "labels": labels[None]}) for ids, labels in parts])
    with_flash(model)
    error = (losses(batch) - alone).abs().mean()
    without_borders = (losses(batch | {"position_ids": None}) - alone).abs().mean()
    assert error < 0.05 < 0.25 < without_borders, (error, without_borders)


CHECKS = [
    trainer_resumes,
    trainer_predicts_each_row_once,
    accelerate_resumes,
    a_plain_loop_resumes_under_fsdp2,
    trainer_resumes_under_fsdp2,
    documents_stay_apart_in_the_flash_kernel,
]
