import pytest
import torch
from torch.testing import assert_close

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.vocabulary_extension import extended
from seqtrain.training.finetuning.transfer import load_weights
from seqtrain.training.finetuning.vocabulary import carry_rows
from tests.models.tiny import random_audio, tiny_transducer
from tests.models.tiny_language_model import tiny_language_model

OLD, NEW = ["the cat sat on the mat", "that hat"] * 5, ["żółta łódka the cat", "łódka żółta"] * 5


def carried(source, target, old, new):
    with torch.no_grad():
        for parameter in target.parameters():
            parameter.normal_()
    weights = source.state_dict()
    assert load_weights(target, weights | carry_rows(weights, target.state_dict(), old, new), []) == ([], [])
    return target


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
def test_an_extension_keeps_every_label_and_spells_the_new_text(kind):
    old = Tokenizer.train(OLD, kind, 30)
    both = extended(old, Tokenizer.train(NEW, kind, 30))
    assert both.pieces(range(len(old))) == old.pieces(range(len(old)))
    assert old.unknown_pieces(NEW[0])
    assert [both.decode(both.encode(text)) for text in (OLD[0], NEW[0])] == [OLD[0], NEW[0]]


def test_pieces_of_another_kind_are_refused():
    with pytest.raises(InputError, match=r"tokenizer\.kind=unigram"):
        extended(Tokenizer.train(OLD, "unigram", 30), Tokenizer.train(NEW, "bpe", 30))


def test_shared_pieces_the_blank_and_the_durations_keep_their_logits():
    old, new = Tokenizer.train(OLD, "bpe", 30), Tokenizer.train(NEW, "bpe", 25)
    options = {"joint": {"durations": [0, 1, 2]}, "ctc_weight": 0.5}
    source, target = (tiny_transducer(vocab_size=len(tokenizer), **options) for tokenizer in (old, new))
    carried(source, target, old, new)
    shared = sorted(set(old.pieces(range(len(old)))) & set(new.pieces(range(len(new)))))

    def logits(model, tokenizer):
        labels = [*map(tokenizer.pieces(range(len(tokenizer))).index, shared), model.blank]
        encoded = model.encode(*random_audio([2000]))[0][0]
        predicted = model.predict(torch.tensor([labels]))[0]
        tokens, durations = model.joint(model.joint.encoder_projection(encoded)[:, None], predicted)
        return tokens[..., labels], durations, model.ctc_output(encoded)[..., labels]

    assert 5 < len(shared) < len(new)
    assert_close(logits(target, new), logits(source, old))


def test_ngrams_start_afresh_once_the_labels_move():
    old, new = (LosslessTokenizer.train(map(str.encode, texts), "bpe", 285) for texts in (OLD, NEW))
    source, fresh = tiny_language_model(len(old)).state_dict(), tiny_language_model(len(new)).state_dict()
    name = "embedding.table.weight"
    fresh[name].zero_()
    table = carry_rows(source, fresh, old, new)[name]
    assert_close(table[[0, new.boundary]], source[name][[0, old.boundary]])
    assert not table[new.boundary + 2 :].any()


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_an_extended_language_model_keeps_its_logits_and_ngrams(kind):
    old = LosslessTokenizer.train(map(str.encode, OLD), kind, 280)
    new = extended(old, LosslessTokenizer.train(map(str.encode, NEW), "bpe", 290))
    assert len(new) > len(old)
    assert new.decode(new.encode(NEW[0])) == NEW[0].encode()
    source = tiny_language_model(len(old))
    target = carried(source, tiny_language_model(len(new)), old, new)
    labels = torch.from_numpy(old.encode(OLD[0]))[None]
    assert_close(target(labels)[..., [*range(len(old)), new.boundary]], source(labels))


def test_a_piece_of_one_byte_starts_from_that_bytes_rows():
    old, new = LosslessTokenizer(), LosslessTokenizer.train(map(str.encode, OLD), "bpe", 280)
    source, fresh = tiny_language_model(len(old)).state_dict(), tiny_language_model(len(new)).state_dict()
    (piece,) = new.encode("t")
    assert piece >= 256
    for name, rows in carry_rows(source, fresh, old, new).items():
        assert_close(rows[piece], source[name][ord("t")])
