"""What a fixed number of packs a step does to a training run, and the two remedies of Krell et al."""


def advice(samples: int, packs: int, packs_per_step: int, betas: tuple[float, float]) -> str:
    factor = samples / packs
    opening = f"Packing factor {factor:.2f}: {samples:,} samples in {packs:,} packs."
    if samples == packs:
        return f"{opening} A step holds as many samples as without packs."
    smaller = max(1, round(packs_per_step / factor))
    first, second = (beta**factor for beta in betas)
    return (
        f"{opening} A step of {_packs(packs_per_step)} holds about {packs_per_step * factor:,.0f} samples.\n"
        f"If your settings were tuned for {packs_per_step:,} a step, do one of these:\n"
        f"  - use a smaller batch: {_packs(smaller)} a step, over all accumulation and processes, "
        f"which is about {smaller * factor:,.0f} samples\n"
        f"  - or raise Adam's betas to the power of the factor: "
        f"training.adam_beta1={first:.6g} training.adam_beta2={second:.6g}"
    )


def _packs(count: int) -> str:
    return "1 pack" if count == 1 else f"{count:,} packs"
