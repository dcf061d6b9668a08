"""Scores a dataset with a pool of Ray Data actors, each with a GPU context of its own.

Usage: python score_with_ray.py

On a cluster, ask for `num_gpus=1` where Ray knows the GPUs, and set WGVK_ADAPTER on machines that
have several: Vulkan does not read CUDA_VISIBLE_DEVICES.
"""

import pickle

import numpy as np
import ray

import wgvk


class Scorer:
    """The model arrives as bytes, so that only the actors load it."""

    def __init__(self, pickled):
        self.model = pickle.loads(pickled)

    def __call__(self, batch):
        return {**batch, "scores": self.model(batch["features"])}


def score(dataset, model, workers=2):
    """The dataset with a column "scores". The model's batch size must be dynamic."""
    return dataset.map_batches(
        Scorer,
        fn_constructor_args=[pickle.dumps(model)],
        batch_size=64,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=0.5,
    )


def build_classifier(weights):
    program = wgvk.Program()
    features = program.input("features", [program.symbol("rows", 64, 1, 64), weights.shape[1]])
    program.output(program.call("aten._softmax", program.call("aten.linear", features, weights), 1))
    return wgvk.compile(program)


def main():
    rng = np.random.default_rng(0)
    weights, features = (rng.standard_normal((n, 20), np.float32) for n in (3, 1000))
    ray.init(include_dashboard=False)
    dataset = ray.data.from_items([{"features": row} for row in features], override_num_blocks=8)
    rows = score(dataset, build_classifier(weights)).take_all()

    expected = np.exp(np.stack([row["features"] for row in rows]) @ weights.T)
    error = np.abs(
        [row["scores"] for row in rows] - expected / expected.sum(1, keepdims=True)
    ).max()
    print(f"{len(rows)} rows scored, within {error:.1e} of NumPy")


if __name__ == "__main__":
    main()
