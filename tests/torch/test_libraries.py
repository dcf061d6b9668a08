"""The libraries that people train with, each on its first tutorial's job, with tiny models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import assert_matches, randn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
IDS = torch.arange(96).reshape(12, 8) * 7 % 40


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    return kind(transformers.BertConfig(num_hidden_layers=1, **SIZES))


def regression():
    x = randn(32, 4)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8, shuffle=True, pin_memory=True)


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"use_cpu": True}])
def test_trainer_trains_saves_and_resumes(options, tmp_path):
    def train(**resuming):
        data = [{"input_ids": x, "labels": int(x[0] > 20)} for x in IDS]
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=6, max_steps=8, save_steps=4, learning_rate=0.02,
            report_to=[], disable_tqdm=True, **options,
        )  # fmt: skip
        trainer = transformers.Trainer(bert(), arguments, train_dataset=data, eval_dataset=data)
        trainer.train(**resuming)
        assert trainer.model.device.type == ("cpu" if "use_cpu" in options else "wgvk")
        return trainer.evaluate()["eval_loss"]

    loss = train()
    assert loss < 0.6
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-4")) == pytest.approx(loss, 1e-4)


def test_accelerate_trains():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator, model = Accelerator(mixed_precision="fp16"), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, regression())
    for x, y in [*loader] * 10:
        optimizer.zero_grad()
        accelerator.backward(loss := F.mse_loss(model(x), y))
        optimizer.step()
    AcceleratorState._reset_state(True)
    assert loss.device.type == "wgvk" and loss.item() < 0.01


def test_lightning_trains(tmp_path):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            assert batch[0].device.type == "wgvk" and torch.is_autocast_enabled("wgvk")
            self.log("loss", loss := F.mse_loss(self.layer(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(max_epochs=10, precision="16-mixed", default_root_dir=tmp_path)
    trainer.fit(Regression(), regression())
    assert trainer.callback_metrics["loss"] < 0.01


def test_peft_trains_saves_and_loads(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="SEQ_CLS")
    model, ids = peft.get_peft_model(bert(), config).to("wgvk"), IDS.to("wgvk")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(2):
        model(ids, labels=ids[:, 0] % 2).loss.backward()
        optimizer.step()
    model.eval().save_pretrained(tmp_path)
    for device in ("cpu", "wgvk"):
        loaded = peft.PeftModel.from_pretrained(bert().to(device), tmp_path)
        assert_matches(loaded(IDS.to(device)).logits.cpu(), model(ids).logits.cpu())


def test_diffusers_makes_the_cpus_picture():
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        8, layers_per_block=1, block_out_channels=(8, 8), norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip

    def picture(device):
        pipeline = diffusers.DDPMPipeline(copy.deepcopy(unet), diffusers.DDPMScheduler()).to(device)
        generator = torch.Generator(device).manual_seed(1)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    torch.testing.assert_close(picture("wgvk"), picture("cpu"), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_pretrained_model_loads_onto_the_device(tmp_path):
    model = bert().eval()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map="wgvk")
    assert_matches(loaded(IDS.to("wgvk")).logits.cpu(), model(IDS).logits)


@torch.no_grad()
def test_mixtral_runs_on_the_device():
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_local_experts": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).eval()
    want = model(IDS[:2]).logits
    assert_matches(model.to("wgvk")(IDS[:2].to("wgvk")).logits.cpu(), want)


@pytest.mark.network
def test_sentence_transformers_encodes():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Prices are rising fast."]
    got, want = (SentenceTransformer(name, device=x).encode(texts) for x in ("wgvk", "cpu"))
    assert abs(got - want).max() < 1e-5
