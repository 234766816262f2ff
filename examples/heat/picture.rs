//! Draws the plate's temperatures as a PNG.

use std::f64::consts::TAU;
use std::fs;
use std::io;
use std::path::Path;

/// Colours from the coldest to the hottest.
const PALETTE: [[f64; 3]; 7] = [
    [6.0, 6.0, 28.0],
    [44.0, 18.0, 100.0],
    [126.0, 30.0, 122.0],
    [206.0, 58.0, 84.0],
    [248.0, 128.0, 30.0],
    [253.0, 204.0, 72.0],
    [255.0, 253.0, 226.0],
];

const ISOTHERMS: f64 = 14.0;

/// Writes a picture with a pixel for each cell.
pub(crate) fn write(path: &Path, plate: &[f64], size: usize) -> Result<(), String> {
    encode(plate, size as u32)
        .and_then(|png| fs::write(path, png))
        .map_err(|error| format!("could not write {}: {error}", path.display()))
}

fn encode(plate: &[f64], size: u32) -> io::Result<Vec<u8>> {
    let coldest = plate.iter().copied().fold(f64::INFINITY, f64::min);
    let range = plate.iter().map(|cell| cell - coldest).fold(f64::MIN_POSITIVE, f64::max);
    // The power spends more of the palette on the faint heat far from the burners.
    let warmth = |cell: &f64| ((cell - coldest) / range).powf(0.65);
    let pixels: Vec<u8> = plate.iter().map(warmth).flat_map(colour).collect();

    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, size, size);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()?;
    Ok(png)
}

/// The colour of a warmth from 0 to 1, a little darker on each isotherm.
fn colour(warmth: f64) -> [u8; 3] {
    let position = warmth * (PALETTE.len() - 1) as f64;
    let (colder, hotter) = (PALETTE[position.floor() as usize], PALETTE[position.ceil() as usize]);
    let shade = 1.0 - 0.15 * (0.5 - 0.5 * (TAU * ISOTHERMS * warmth).cos()).powi(6);
    [0, 1, 2].map(|channel| {
        (shade * (colder[channel] + position.fract() * (hotter[channel] - colder[channel]))) as u8
    })
}
