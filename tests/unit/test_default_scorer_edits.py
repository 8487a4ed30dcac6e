"""No edit that changes the meaning of a right answer leaves it scoring 1."""

from hypothesis import given, settings
from hypothesis import strategies as st

from verl_ext.rewards.builtin import default_scorer

FRAMES = st.sampled_from(
    [
        r"So we get $\boxed{\text{@}}$.",
        "Answer: @",
        "**Final answer:** @.\nThat took 2 steps.",
        "The answer is @.",
        "<answer>@</answer>",
        "Step 1 is done. In the end it comes to @.",
    ]
)
UNITS = [
    *["m", "mm", "Mm", "cm^2", "cm^3", "cm", "square feet", "feet", "km/h", "km/s", "m/s^2", "mph", "miles"],
    *["kg", "g", "hours", "minutes", "dollars", "cents", "euros", "°C", "°F", "K", "radians", "MB", "Mb", "GiB"],
    *["apples", "oranges", "km north", "km south"],
]
BEFORE = [
    *["-", "−", "negative ", "minus ", "not ", "never ", "at least ", "at most ", "less than ", "more than ", "over "],
    *["< ", "≥ ", "±", "half of ", "twice ", "the square root of ", "the reciprocal of ", "1/", "0.", "1", "1 or "],
]
AFTER = [
    *[" hundred", " thousand", " dozen", " thirds", " and a half", " squared", " cubed", " factorial", " or more"],
    *[" at most", " plus one", " or 1", " ± 1", " BC", "0", ".5", "^2", "²", "_{16}", "/7", ":30", "k", "x", " + x"],
]


@st.composite
def edited_numbers(draw):
    number, unit = draw(st.integers(3, 999)), draw(st.sampled_from(["", "", " km", " apples"]))
    edit = st.sampled_from([f"{before}{number}" for before in BEFORE] + [f"{number}{after}" for after in AFTER])
    return f"{number}{unit}", draw(edit) + unit


@st.composite
def edited_units(draw):
    number, unit = draw(st.integers(2, 999)), draw(st.sampled_from(UNITS))
    other = draw(st.sampled_from([other for other in UNITS if other != unit]))
    return f"{number} {unit}", f"{number} {other}"


@st.composite
def edited_fields(draw):
    """Swapped or doubled fields keep a product or a quotient, which is all that a LaTeX parser sees."""
    first, second = draw(st.lists(st.integers(2, 6), min_size=2, max_size=2, unique=True))
    return draw(
        st.sampled_from(
            [
                (f"{first}:{second + 10}", f"{2 * first}:{2 * second + 20}"),
                (f"{first}:{second}0 AM".replace("60", "00"), f"{first}:{second}0 PM".replace("60", "00")),
                (f"1:{first}:{second}", f"1:{second}:{first}"),
                (f"N{first}O{second}", f"N{second}O{first}"),
                (f"1.{first}.{second}", f"1.{second}.{first}"),
                (f"({first}, {second})", f"({second}, {first})"),
                (f"{first} hours {second} minutes", f"{second} hours {first} minutes"),
                (f"2024-0{first}-0{second}", f"2024-0{second}-0{first}"),
                (f"101_{first}", f"101_{second}"),
            ]
        )
    )


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(FRAMES, edited_numbers() | edited_units() | edited_fields())
def test_an_edit_of_the_meaning_loses_the_reward(frame, pair):
    truth, edited = pair
    assert default_scorer(frame.replace("@", truth), truth, False)["score"] == 1
    assert default_scorer(frame.replace("@", edited), truth, False)["score"] == 0
