"""Facts about writing systems that matter when wrapped lines are joined."""

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
    "\u2e80-\u312f\u3190-\u31ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han, kana and their punctuation.
    "\ufe30-\ufe4f\uff01-\uff9f"  # Vertical, full-width and half-width forms.
)
"""The ranges, for a regex character class, of the scripts that put no space between words. Korean has spaces."""
