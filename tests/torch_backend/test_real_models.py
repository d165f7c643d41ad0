"""Published checkpoints under torch.compile, on the CPU. They come from the Hugging Face Hub."""

import pytest

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow
STRICT = {"backend": "ferrule", "options": {"fallback": False}}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def loaded(kind, name, **settings):
    try:
        return kind.from_pretrained(name, **settings)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_minilm_gives_eagers_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = loaded(hf.AutoModel, name), loaded(hf.AutoTokenizer, name)
    compiled = torch.compile(model, **STRICT)
    sentences = ["A kernel is written once.", "Tapes replay it for every token, at no cost.", "Yes"]
    for batch in sentences[:1], sentences, [" ".join(sentences * 9), *sentences]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        actual, expected = compiled(**inputs), model(**inputs)
        torch.testing.assert_close(actual.to_tuple(), expected.to_tuple(), rtol=1e-4, atol=2e-5)


def test_resnet_50_gives_eagers_logits():
    model = loaded(hf.AutoModelForImageClassification, "microsoft/resnet-50")
    compiled = torch.compile(model, **STRICT)
    torch.manual_seed(0)
    for batch in 1, 2:
        images = torch.randn(batch, 3, 224, 224)
        torch.testing.assert_close(
            compiled(images).logits, model(images).logits, rtol=1e-4, atol=1e-4
        )


def test_smollm2_generates_eagers_tokens_with_a_static_cache():
    import ferrule.torch

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = loaded(hf.AutoModelForCausalLM, name, dtype=torch.float32)
    prompt = loaded(hf.AutoTokenizer, name)("The sky is blue because", return_tensors="pt")
    settings = {"max_new_tokens": 20, "min_new_tokens": 20, "cache_implementation": "static"}
    expected = model.generate(**prompt, **settings)
    device = ferrule.torch.device_for(torch.device("cpu"))
    before = device.stats().submissions
    model.forward = torch.compile(model.forward, **STRICT)
    assert model.generate(**prompt, **settings).tolist() == expected.tolist()
    assert device.stats().submissions - before == 20  # the prompt, and then one for each token
