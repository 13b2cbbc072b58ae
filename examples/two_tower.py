"""Trains a two-tower model, stops on recall over the whole catalogue, and exports its search.

python -m examples.two_tower
python -m examples.two_tower --data FOLDER  # train.txt and test.txt, in LightGCN's format
"""

import math
import time
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_sparse_optim as tso
from examples import interactions

keras = tf.keras
FLAGS = flags.FLAGS
K, BATCH, VALIDATION_SHARE = 20, 2048, 0.01


class TwoTower(keras.Model):
    """Each tower is a table. The loss and the search share the items'."""

    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users = tso.layers.Embedding(users, FLAGS.width, name="users")
        self.items = tso.layers.Embedding(items, FLAGS.width, name="items")
        self.softmax = tso.layers.SampledSoftmax(
            self.items,
            FLAGS.negatives,
            FLAGS.sampler,
            temperature=FLAGS.temperature,
            score="cosine",
        )
        self.best = tso.layers.TopK(self.items, K, score="cosine")
        self.best.build()
        self.ranking = [tso.metrics.RecallAtK(K), tso.metrics.NDCGAtK(K)]

    def call(self, pairs: Any) -> Any:
        """The layer has the labels and gives the losses, so `compile` needs no `loss`."""
        losses = self.softmax(self.users(pairs[:, 0]), pairs[:, 1])
        self.add_loss(tf.reduce_mean(losses))
        return losses

    def recommend(self, users: Any, k: Any = None, exclude: Any = None) -> dict[str, Any]:
        scores, ids = self.best(self.users(users), k=k, exclude=exclude)
        return {"scores": scores, "ids": ids}

    def test_step(self, batch: Any) -> dict[str, Any]:
        """Validation searches all items, less those that the user was trained on."""
        ids = self.recommend(batch["users"], exclude=batch["seen"])["ids"]
        for metric in self.ranking:
            metric.update_state(batch["relevant"], ids)
        return {metric.name: metric.result() for metric in self.ranking}


class Report(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []  # Of each epoch, without its validation.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self.start)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        loss, recall = logs["loss"], logs[f"val_recall_at_{K}"]
        print(f"epoch {epoch + 1:2}: loss {loss:.3f}, validation recall {recall:.4f}", flush=True)


def questions(data: interactions.Interactions, seen: np.ndarray, relevant: np.ndarray) -> Any:
    """Batches of the users who have relevant items."""
    users, lists = np.unique(relevant[:, 0]), {"seen": seen, "relevant": relevant}
    everyone = {"users": tf.constant(users)}
    everyone |= {name: tf.gather(data.by_user(pairs), users) for name, pairs in lists.items()}
    starts = tf.data.Dataset.range(0, len(users), BATCH)
    return starts.map(lambda at: {name: each[at : at + BATCH] for name, each in everyone.items()})


def export(model: TwoTower, folder: str) -> None:
    """A SavedModel of stock ops, with the two tables and no optimizer."""
    served = tf.Module()
    tables = model.users.embeddings, model.items.embeddings
    served.tables = [it if isinstance(it, tf.Variable) else it.value for it in tables]
    signature = [
        tf.TensorSpec([None], tf.int64, "users"),
        tf.TensorSpec([], tf.int32, "k"),
        tf.TensorSpec([None, None], tf.int64, "exclude"),  # Padded with -1.
    ]
    served.recommend = tf.function(model.recommend, input_signature=signature)
    tf.saved_model.save(served, folder, signatures=served.recommend)


def main(_: list[str]) -> None:
    began = time.perf_counter()
    keras.utils.set_random_seed(FLAGS.seed)
    try:
        data = interactions.from_folder(FLAGS.data) if FLAGS.data else interactions.movielens()
    except (ValueError, OSError, EOFError) as error:
        raise SystemExit(f"Cannot read the data. {error}") from None
    if len(data.train) < 2:
        raise SystemExit("There must be a pair to train on, and one to validate on.")
    held_out = math.ceil(VALIDATION_SHARE * len(data.train))
    validation, train = np.split(np.random.permutation(data.train), [held_out])
    print("{:,} users, {:,} items, {:,} pairs".format(*data.counts, len(data.train)))

    batches = tf.data.Dataset.from_tensors(train).map(tf.random.shuffle).rebatch(BATCH)
    steps = math.ceil(len(train) / BATCH)
    rate = keras.optimizers.schedules.CosineDecay(FLAGS.learning_rate, steps * FLAGS.epochs)
    model, report = TwoTower(*data.counts), Report()
    model.compile(tso.optimizers.SparseAdam(rate, weight_decay=FLAGS.weight_decay))
    stop = keras.callbacks.EarlyStopping(
        f"val_recall_at_{K}", mode="max", patience=FLAGS.patience, restore_best_weights=True
    )
    model.fit(
        batches.apply(tf.data.experimental.assert_cardinality(steps)),
        validation_data=questions(data, train, validation),
        epochs=FLAGS.epochs,
        callbacks=[report, stop],
        shuffle=False,
        verbose=0,
    )

    test, start = questions(data, data.train, data.test), time.perf_counter()
    found = model.evaluate(test, return_dict=True, verbose=0)
    evaluation, epoch = time.perf_counter() - start, np.median(report.seconds)
    print(f"test: Recall@{K} {found[f'recall_at_{K}']:.4f}, NDCG@{K} {found[f'ndcg_at_{K}']:.4f}")
    print(f"seconds: an epoch {epoch:.2f}, testing all users {evaluation:.2f}, ", end="")
    print(f"in all {time.perf_counter() - began:.0f}")

    export(model, FLAGS.export)
    user = data.test[:1, 0]
    seen = tf.gather(data.by_user(data.train), user).to_tensor(-1)
    served = tf.saved_model.load(FLAGS.export)
    answer = served.recommend(user, 5, seen)["ids"].numpy()[0]
    print(f"{FLAGS.export} recommends to user {user[0]} the items {answer.tolist()}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "A folder in LightGCN's format. Without it, MovieLens.")
    flags.DEFINE_string("export", "build/two_tower", "Where the SavedModel goes.")
    flags.DEFINE_integer("width", 256, "Width of the tables.", lower_bound=1)
    flags.DEFINE_integer("epochs", 15, "Passes over the pairs, at most.", lower_bound=1)
    flags.DEFINE_integer("patience", 4, "Epochs without a better recall.", lower_bound=1)
    flags.DEFINE_enum("sampler", "uniform", ["uniform", "in_batch", "mixed"], "The negatives.")
    flags.DEFINE_integer("negatives", 1024, "Those drawn for each batch.", lower_bound=1)
    flags.DEFINE_float("temperature", 0.1, "Divides the cosines.", lower_bound=1e-3)
    flags.DEFINE_float("learning_rate", 0.005, "At the start of a cosine schedule.", lower_bound=0)
    flags.DEFINE_float("weight_decay", 1.0, "Of the rows that a step touches.", lower_bound=0)
    flags.DEFINE_integer("seed", 0, "For the split, the first weights and the draws.")
    app.run(main)
