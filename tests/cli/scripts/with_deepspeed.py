import deepspeed
from common import ACCUMULATION, ROWS, model, trains_on

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": ACCUMULATION,
    "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
}
engine, _, loader, _ = deepspeed.initialize(model=model(), training_data=ROWS, config=config)
assert len(config) == 3
engine.load_checkpoint("out")
for batch in deepspeed.utils.RepeatingLoader(loader):
    trains_on(step := engine.global_steps, batch)
    engine.backward(engine(**batch).loss)
    engine.step()
    if step < engine.global_steps == 3:
        engine.save_checkpoint("out")
    if engine.global_steps == 8:
        break
