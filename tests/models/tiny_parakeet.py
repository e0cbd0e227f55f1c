"""A small random Parakeet, made by `transformers` and `tokenizers` alone, and what they compute with one."""

import numpy as np
import pytest
import torch

from seqtrain.data.corpus import read_corpus

TEXTS = [utterance.text for utterance in read_corpus("demo:train")[:200]]


def save_tiny_parakeet(folder, *, tdt=True, bias=False, subsampling=8):
    transformers = pytest.importorskip("transformers")
    tokenizer = _tokenizer(transformers)
    encoder = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "subsampling_conv_channels": 8,
        "subsampling_factor": subsampling,
        "num_mel_bins": 32,
        "attention_bias": bias,
        "convolution_bias": bias,
        "scale_input": bias,
    }
    sizes = {"vocab_size": len(tokenizer), "blank_token_id": len(tokenizer) - 1, "decoder_hidden_size": 24}
    model_class = transformers.ParakeetForTDT if tdt else transformers.ParakeetForRNNT
    torch.manual_seed(0)
    model = model_class(model_class.config_class(encoder_config=encoder, pad_token_id=tokenizer.pad_token_id, **sizes))
    for name, tensor in model.state_dict().items():  # so that no bias is zero, and no two norms are alike
        if "norm" in name and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=1.5 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)
    with torch.no_grad():
        model.joint.head.bias[len(tokenizer) - 1] += 1.5
        # Their TDT search has no limit on the labels of one frame, and a random model would never leave it.
        model.joint.head.bias[len(tokenizer) : len(tokenizer) + 1] -= 5
    model.generation_config.update(
        decoder_start_token_id=len(tokenizer) - 1,
        eos_token_id=len(tokenizer),
        suppress_tokens=list(range(len(tokenizer), model.joint.head.out_features)) or None,
    )
    model.save_pretrained(folder)
    extractor = transformers.ParakeetFeatureExtractor(feature_size=32)
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def _tokenizer(transformers):
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=["<unk>", "<pad>"], show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    backend.add_special_tokens(["<blank>"])
    return transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")


def demo_clips(count=4):
    """Of different lengths."""
    return [item.read(16000)[: 16000 - 2777 * index] for index, item in enumerate(read_corpus("demo:test")[:count])]


class Oracle:
    """A folder as `transformers` loads it."""

    def __init__(self, folder):
        transformers = pytest.importorskip("transformers")
        (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
        self.model, problems = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values())
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, clips, texts=None):
        return self.processor([np.asarray(clip) for clip in clips], texts, sampling_rate=16000)

    def transcribe(self, clips):
        sequences = self.model.generate(**self.inputs(clips), max_new_tokens=1000).sequences
        return [" ".join(text.split()) for text in self.processor.batch_decode(sequences, skip_special_tokens=True)]
