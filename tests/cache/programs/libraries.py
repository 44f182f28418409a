"""Four libraries, each used as its manual shows, compiled and compared with eager. The argument chooses one."""

import sys

import torch
from torch import nn

BACKEND = "aot_eager"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog sat ran here there".split()
TEXTS = ["a cat sat", "a dog ran there", "cat", "a dog sat here a cat ran", "dog ran", "here"]


def bert():
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=len(WORDS), **sizes))
    return model, BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def lightning(compiles):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def forward(self, x):
            return self.linear(x)

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, data = Regression(), torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 1))
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(torch.compile(model, backend=BACKEND) if compiles else model, torch.utils.data.DataLoader(data, 4))
    return model.state_dict()


def trainer(compiles):
    from transformers import Trainer, TrainingArguments

    model, tokenizer = bert()
    data = [{**tokenizer(text), "label": len(text) % 2} for text in TEXTS]
    compiling = {"torch_compile_backend": BACKEND} if compiles else {}
    arguments = TrainingArguments("out", per_device_train_batch_size=2, save_strategy="no", use_cpu=True, **compiling)
    Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    return model.state_dict()


def pipeline(compiles):
    from transformers import pipeline

    model, tokenizer = bert()
    classify = pipeline("text-classification", model=model.eval(), tokenizer=tokenizer)
    if compiles:
        classify.model = torch.compile(classify.model, backend=BACKEND)
    return [result["score"] for result in classify(TEXTS, batch_size=2)]


def sentence_transformers(compiles):
    from sentence_transformers import SentenceTransformer

    for part in bert():
        getattr(part, "bert", part).save_pretrained("encoder")
    model = SentenceTransformer("encoder", device="cpu", local_files_only=True)
    if compiles:
        model.compile(backend=BACKEND)
    return model.encode(TEXTS, batch_size=2, convert_to_tensor=True)


results = []
for compiles in (True, False):
    torch.manual_seed(0)
    results.append(globals()[sys.argv[1]](compiles))
torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
