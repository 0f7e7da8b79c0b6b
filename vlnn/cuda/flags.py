"""An `Epilogue`'s steps as flags, so that one compiled kernel can serve every combination."""

from vlnn.base.geometry import Epilogue

BIASED, NORMALISED, ADDED, RECTIFIED = 1, 2, 4, 8


def flags_of(epilogue: Epilogue) -> int:
    bias, _, _, moments, residual, leak = epilogue
    flags = BIASED * (bias is not None) | NORMALISED * (moments is not None)
    return flags | ADDED * (residual is not None) | RECTIFIED * (leak is not None)
