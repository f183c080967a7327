"""The transformers Trainer, on a tiny model of the script's own that is saved and loaded again."""

import logging
import sys
from dataclasses import dataclass, field

import torch
import transformers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

logging.basicConfig(
    format="%(levelname)s - %(name)s - %(message)s", handlers=[logging.StreamHandler(sys.stdout)]
)
logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass
class ModelArguments:
    hidden_size: int = field(default=8, metadata={"help": "The width of the model."})
    vocab_size: int = 20


class Classifier(BertForSequenceClassification):
    def size(self):
        return sum(parameter.numel() for parameter in self.parameters())


class Sentences(torch.utils.data.Dataset):
    def __init__(self, vocab_size):
        self.tokens = torch.randint(vocab_size, (16, 6))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "labels": self.tokens[index, 0] % 2}


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def train(rate):
    set_seed(3)
    sizes = ModelArguments()
    config = BertConfig(
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden_size,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    model, data = Classifier(config), Sentences(sizes.vocab_size)
    logger.info("Training %d parameters with %s", model.size(), sizes)
    arguments = TrainingArguments(
        "out", learning_rate=rate, num_train_epochs=2, logging_steps=2, report_to="none"
    )
    trainer = Trainer(model, arguments, train_dataset=data, compute_metrics=compute_metrics)
    trainer.train()
    trainer.save_model("final")
    logger.info("Accuracy: %s", trainer.evaluate(data)["eval_accuracy"])
    # It has one label more than what was saved, which transformers reports unless it is silenced.
    loaded = Classifier.from_pretrained("final", num_labels=3, ignore_mismatched_sizes=True)
    return loaded.bert(data.tokens).pooler_output.sum().item()


if __name__ == "__main__":
    print("result", train(0.1))
