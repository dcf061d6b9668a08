"""Fine-tunes DistilBERT with LoRA on the wgvk device, and ships it as a .wgvk file.

Usage: python finetune.py [FOLDER] [--steps N]
Run it again with more steps, and it resumes from FOLDER. It needs transformers and peft.
"""

import argparse
from itertools import product
from pathlib import Path

import peft
import torch
from rich.progress import track
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import wgvk
import wgvk.torch

REPOSITORY = "distilbert/distilbert-base-uncased"
# A toy task, with generated sentences: is it about an animal, or about a vehicle?
THINGS = ["cat dog horse sheep rabbit eagle", "car truck bus train boat tractor"]
FORMS = ["I saw a {} today.", "The {} was fast.", "Whose {} is that?", "Look, a {}!"]
UNSEEN = ["A goat stood there.", "A van stood there."]


def lora_model():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], lora_dropout=0.1
    )
    return peft.get_peft_model(model, config).to("wgvk").train()


def train(model, tokenize, steps, checkpoint):
    rows = [(x.format(y), n) for n in (0, 1) for x, y in product(FORMS, THINGS[n].split())]
    ids, mask = tokenize([text for text, _ in rows], "pt")
    labels = torch.tensor([label for _, label in rows])
    optimizer, first = (
        torch.optim.AdamW((x for x in model.parameters() if x.requires_grad), 1e-3),
        0,
    )
    if checkpoint.exists():
        first, weights, moments, on_cpu, on_device = torch.load(checkpoint)
        peft.set_peft_model_state_dict(model, weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(on_cpu)
        torch.wgvk.set_rng_state(on_device)

    compiled = torch.compile(model, backend="wgvk")
    for _ in track(range(first, steps), f"Training from step {first}"):
        chosen = torch.randint(len(rows), (8,))
        batch = [x[chosen].to("wgvk") for x in (ids, mask, labels)]
        compiled(*batch[:2], labels=batch[2]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    weights, generators = (
        peft.get_peft_model_state_dict(model),
        (torch.get_rng_state(), torch.wgvk.get_rng_state()),
    )
    torch.save((max(first, steps), weights, optimizer.state_dict(), *generators), checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)

    def tokenize(texts, kind):
        batch = tokenizer(texts, padding="max_length", max_length=8, return_tensors=kind)
        return batch["input_ids"], batch["attention_mask"]

    train(model := lora_model(), tokenize, options.steps, options.folder / "checkpoint.pt")
    merged, file = model.cpu().merge_and_unload().eval(), options.folder / "classifier.wgvk"
    wgvk.compile(merged, tokenize(UNSEEN, "np")).save(file)
    for text, logits in zip(UNSEEN, wgvk.load(file)(*tokenize(UNSEEN, "np")).logits, strict=True):
        print(f"{text} {('animal', 'vehicle')[logits.argmax()]}")


if __name__ == "__main__":
    main()
