"""Files, frames and formulas become validated blocks of rows."""
