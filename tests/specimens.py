"""Images of made-up specimens, and the counts that a scan of them gives."""

import numpy as np


def smooth_noise(rng, shape, width):
    """With a deviation of 1. It is cut from a larger field, so its edges do not match."""
    larger = [size + int(6 * width) + 1 for size in shape]
    rows, columns = np.meshgrid(*map(np.fft.fftfreq, larger), indexing="ij")
    damping = np.exp(-2 * (np.pi * width) ** 2 * (rows**2 + columns**2))
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=larger)) * damping).real
    return field[: shape[0], : shape[1]] / np.sqrt((damping**2).mean())


def wave(rng, rows, columns, period, angle):
    return np.cos(2 * np.pi * ((rows * np.sin(angle) + columns * np.cos(angle)) / period + rng.random()))


def amorphous(rng, rows, columns):
    return smooth_noise(rng, rows.shape, rng.uniform(1.5, 4)) / 2


def grains(rng, rows, columns):
    centres = rng.random((12, 2)) * rows.shape
    nearest = np.hypot(rows[..., None] - centres[:, 0], columns[..., None] - centres[:, 1]).argmin(axis=-1)
    return rng.uniform(-1, 1, 12)[nearest]


def particle(rng, rows, columns):
    down, across = ((each - each.mean()) / each.mean() for each in (rows, columns))
    return 2 * np.exp(-(down**2 + across**2) / rng.uniform(0.15, 0.5)) - 1


def wedge(rng, rows, columns):
    return (columns / columns.max() + rng.uniform(-1, 1) * rows / rows.max()) - 0.5


def lattice(rng, rows, columns):
    period, angle = rng.uniform(5, 20), rng.uniform(0, np.pi)
    return (wave(rng, rows, columns, period, angle) + wave(rng, rows, columns, period, angle + np.pi / 2)) / 2


def lattice_in_step(rng, rows, columns):
    """Its periods fit other row lengths exactly."""
    down, across = rng.choice([2, 4, 8, 16], 2)
    waves = wave(rng, rows, columns, down, np.pi / 2), wave(rng, rows, columns, across, 0)
    return waves[0] * waves[1] if rng.random() < 0.5 else sum(waves) / 2


def checkerboard(rng, rows, columns):
    side = rng.choice([1, 2, 4, 8])
    return (rows // side + columns // side) % 2 * 2.0 - 1


def layers(rng, rows, columns):
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi), np.pi / 2 + rng.normal(0, 0.05)])
    stripes = wave(rng, rows, columns, rng.choice([4, 8, 16, rng.uniform(4, 30)]), angle)
    return np.sign(stripes) if rng.random() < 0.5 else stripes


def interface(rng, rows, columns):
    along = rows if rng.random() < 0.5 else columns
    return np.where(along > along.mean(), 1.0, -1.0)


def vacuum(rng, rows, columns):
    return np.zeros(rows.shape)


def drift(rng, rows, columns):
    """The beam's current wanders, and fades."""
    walk = rng.normal(size=rows.size).cumsum() / np.sqrt(rows.size)
    return (rng.random() * walk + np.linspace(rng.random(), 0, rows.size)).reshape(rows.shape)


ALL = [amorphous, grains, particle, wedge, interface, vacuum, drift]
ALL += [lattice, lattice_in_step, checkerboard, layers]


def scan_of(specimen, shape, dose, seed=0):
    """Frames of 4x4 pixels, with `dose` counts each. The image darkens them, and its slope tilts them."""
    rng = np.random.default_rng(seed)
    image = specimen(rng, *np.indices(shape))
    down, across = (each[..., None, None] for each in np.gradient(image))
    offsets = np.linspace(-1, 1, 4)
    contrast = 0.4 * image[..., None, None] + 0.2 * (down * offsets[:, None] + across * offsets)
    return rng.poisson(dose / 16 * np.exp(contrast)).astype(np.uint16).reshape(-1, 4, 4)
