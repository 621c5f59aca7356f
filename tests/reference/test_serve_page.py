"""The page at /, in headless Chromium."""

import tiny_models
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def test_answers_side_by_side(serve, page, tmp_path):
    # The last token is markup, and the base model's head gives it much of the time.
    tokenizer = tiny_models.make_tokenizer()
    tokenizer.add_tokens([MARKUP])
    model = tiny_models.make_model(tmp_path / "model", "mistral", vocab_size=len(tokenizer))
    loaded = tiny_models.load(model)
    loaded.lm_head.weight.data[-1] *= 30
    loaded.save_pretrained(model)
    tokenizer.save_pretrained(model)
    tiny_models.make_adapter(tmp_path / "adapters" / MARKUP, model)
    served = serve(
        model, "--adapter-dir", tmp_path / "adapters", "--max-loras", 2, "--api-key", "secret"
    )
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))

    page.goto(served.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Use it").click()
    expect(page.get_by_label(MARKUP)).to_be_checked()
    page.get_by_label("Prompt").fill("the question")
    page.get_by_label("Most tokens").fill("40")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator(".summary")).to_contain_text(["tokens in", "tokens in"])

    with served.client_with("secret") as client:
        ask = {
            "messages": [{"role": "user", "content": "the question"}],
            "temperature": 0,
            "max_tokens": 40,
        }
        expected = [
            client.chat.completions.create(model=name, **ask).choices[0].message.content
            for name in ("base", MARKUP)
        ]
    assert MARKUP in "".join(expected) and expected[0] != expected[1]
    assert page.locator(".content").all_text_contents() == expected
    assert page.locator("article h2").all_text_contents() == ["base", MARKUP]
    left, right = (card.bounding_box() for card in page.locator("article").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    expect(page.locator("#slots tr").first.locator("td")).to_have_text(
        ["0", "serving", MARKUP, "5", "0"]
    )
    assert page.locator("img").count() == 0
    assert all(url.startswith(served.url) for url in fetched)
