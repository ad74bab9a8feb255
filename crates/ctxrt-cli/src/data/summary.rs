//! An array in one line.

use super::{Layout, Number};

/// Longer arrays show half this many numbers from each end.
const SHOWN: usize = 8;

pub fn describe(layout: &Layout, data: &[u8]) -> String {
    let element = layout.element;
    let numbers = data.chunks_exact(element.number_size()).map(|bytes| element.number(bytes));
    let list =
        |numbers: &mut dyn Iterator<Item = Number>| numbers.map(|n| n.to_string()).collect::<Vec<_>>().join(", ");
    if numbers.len() <= SHOWN {
        return format!("{layout} = [{}]", list(&mut numbers.clone()));
    }
    let tail = data[data.len() - SHOWN / 2 * element.number_size()..].chunks_exact(element.number_size());
    let (head, tail) = (list(&mut numbers.clone().take(SHOWN / 2)), list(&mut tail.map(|bytes| element.number(bytes))));
    format!("{layout} = [{head}, ..., {tail}]; {}", statistics(numbers))
}

fn statistics(numbers: impl ExactSizeIterator<Item = Number>) -> String {
    let (total, mut count, mut sum, mut range) = (numbers.len(), 0usize, 0.0, None);
    for number in numbers.filter(|number| !number.to_f64().is_nan()) {
        let (least, greatest) = range.get_or_insert((number, number));
        if number < *least {
            *least = number;
        } else if number > *greatest {
            *greatest = number;
        }
        count += 1;
        sum += number.to_f64();
    }
    let spread = range.map(|(least, greatest)| format!("min {least}, max {greatest}, mean {:?}", sum / count as f64));
    let nans = (count < total).then(|| format!("{} NaN", total - count));
    spread.into_iter().chain(nans).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Element;

    fn floats(values: &[f32]) -> String {
        let layout = Layout { element: Element::named("f32").unwrap(), shape: vec![values.len()] };
        describe(&layout, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    }

    #[test]
    fn short_arrays_are_listed_and_long_ones_measured() {
        assert_eq!(floats(&[]), "f32[0] = []");
        assert_eq!(floats(&[0.1, -2.0]), "f32[2] = [0.1, -2.0]");
        assert_eq!(
            floats(&[f32::NAN, 2.0, 3.0, 4.0, -1.0, 9.0, 7.0, 8.0, 4.0]),
            "f32[9] = [NaN, 2.0, 3.0, 4.0, ..., 9.0, 7.0, 8.0, 4.0]; min -1.0, max 9.0, mean 4.5, 1 NaN"
        );
        assert!(floats(&[f32::NAN; 9]).ends_with("]; 9 NaN"));
    }
}
