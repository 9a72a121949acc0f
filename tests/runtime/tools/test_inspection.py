import xml.etree.ElementTree

import pytest
import tiny
import tokenizers

import decodax


@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_the_picture_has_each_result_with_its_score_and_tokens_as_typed(config, tmp_path):
    words = {f"${index}^<b>$": index for index in range(32)}
    generator = decodax.Generator(tiny.model(config), tokenizers.Tokenizer(tokenizers.models.WordLevel(words)))
    search = decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=4)
    figure = decodax.inspect(generator, [5, 6], search, path=tmp_path / "tree.svg")
    texts = [node.text for node in xml.etree.ElementTree.parse(tmp_path / "tree.svg").iter() if node.text]
    results = generator.generate([5, 6], search, output_metrics=True)[0]
    for result in results:
        assert {f"${token}^<b>$" for token in result.tokens} | {f"length: {result.score:.2f}"} <= set(texts)
    assert len(figure.axes[0].texts) == 1 + 3 * 4
    assert [bar.get_height() for bar in figure.axes[1].patches] == pytest.approx(results[0].metrics.entropy)
    assert len(figure.axes) == (3 if config is tiny.SEQ2SEQ else 2)


def test_a_search_too_wide_to_draw_and_an_unknown_format_are_refused():
    with pytest.raises(ValueError, match="holds 32 beams"):
        decodax.inspect(decodax.Generator(tiny.model()), [5], num_beams=33)
    with pytest.raises(ValueError, match="must end with"):
        decodax.inspect(decodax.Generator(tiny.model()), [5], path="tree.txt")
