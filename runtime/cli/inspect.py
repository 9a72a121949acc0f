"""`decodax inspect`: draws the search for one text."""

from absl.flags import FlagValues

from ...configs.extras import require
from .items import Item
from .loading import load_generator
from .options import check_encoding_has_a_file, constraint_files, search_options
from .output import check_output
from .prompts import naming_bad_inputs, prompt_of


def inspect(model: str, texts: list[str], values: FlagValues) -> int:
    if len(texts) != 1 or not values.output:
        raise ValueError("usage: decodax inspect MODEL TEXT --output=FILE.png|FILE.svg")
    check_output(values.output, *constraint_files(values))
    check_encoding_has_a_file(values)
    require("plots", "matplotlib")
    from ..tools import inspection

    options = search_options(values)
    generator = load_generator(model, values)
    item = Item(texts[0], "the text")
    with naming_bad_inputs(lambda _: item.place):
        inspection.inspect(generator, [prompt_of(item, values)], path=values.output, **options)
    return 0
