//! The API's paths, and the parameters and columns that each is known to have.

use std::fmt;

macro_rules! endpoints {
    ($($name:ident = $label:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Endpoint { $($name),* }

        const ALL: [Endpoint; 18] = [$(Endpoint::$name),*];

        impl Endpoint {
            /// Metric labels. Those under `/v1/` are also the path.
            pub const LABELS: [&str; ALL.len()] = [$($label),*];
        }
    };
}

endpoints! {
    Quotes = "stocks/quotes",
    BulkQuotes = "stocks/bulkquotes",
    Prices = "stocks/prices",
    Candles = "stocks/candles",
    BulkCandles = "stocks/bulkcandles",
    Earnings = "stocks/earnings",
    News = "stocks/news",
    Chain = "options/chain",
    OptionQuotes = "options/quotes",
    Expirations = "options/expirations",
    Strikes = "options/strikes",
    Lookup = "options/lookup",
    FundCandles = "funds/candles",
    MarketStatus = "markets/status",
    User = "user",
    Status = "status",
    Headers = "headers",
    Other = "other",
}

const UNIVERSAL: [&str; 10] = [
    "format",
    "dateformat",
    "columns",
    "headers",
    "human",
    "limit",
    "offset",
    "mode",
    "feed",
    "maxage",
];
const WINDOW: &[&str] = &["from", "to", "date", "countback"];

#[rustfmt::skip]
const CHAIN_PARAMETERS: &[&str] = &[
    "date", "expiration", "dte", "from", "to", "month", "year", "weekly", "monthly", "quarterly",
    "strike", "delta", "strikeLimit", "range", "side", "minBid", "maxBid", "minAsk", "maxAsk",
    "maxBidAskSpread", "maxBidAskSpreadPct", "minOpenInterest", "minVolume", "nonstandard", "am", "pm",
];

#[rustfmt::skip]
const QUOTE_COLUMNS: &[&str] = &[
    "symbol", "ask", "askSize", "bid", "bidSize", "mid", "last", "change", "changepct", "volume", "updated",
];

#[rustfmt::skip]
const CONTRACT_COLUMNS: &[&str] = &[
    "optionSymbol", "underlying", "expiration", "side", "strike", "firstTraded", "dte", "updated",
    "bid", "bidSize", "mid", "ask", "askSize", "last", "openInterest", "volume", "inTheMoney",
    "intrinsicValue", "extrinsicValue", "underlyingPrice", "iv", "delta", "gamma", "theta", "vega",
];

/// Whether the API has this path, in any version.
pub fn exists(path: &str) -> bool {
    match path.split('/').nth(1).unwrap_or_default() {
        "user" | "status" | "headers" => true,
        first => first
            .strip_prefix('v')
            .is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit())),
    }
}

/// The status page needs no token, and is the same for everyone.
pub fn is_public(path: &str) -> bool {
    path.trim_end_matches('/') == "/status"
}

/// A path taken apart. `subject` is the symbol, or empty in the list form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route<'a> {
    pub endpoint: Endpoint,
    pub resolution: Option<Resolution>,
    pub subject: &'a str,
    /// False if the endpoint is known but the rest of the path is not.
    pub regular: bool,
}

impl Endpoint {
    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }

    pub fn labelled(label: &str) -> Option<Self> {
        ALL.into_iter().find(|endpoint| endpoint.label() == label)
    }

    /// Outside `/v1/`: free, and about the service rather than the market.
    pub fn is_utility(self) -> bool {
        matches!(self, Self::User | Self::Status | Self::Headers)
    }

    pub fn is_stock_price(self) -> bool {
        matches!(self, Self::Quotes | Self::BulkQuotes | Self::Prices)
    }

    /// Its answer is nothing but columns of equal length.
    pub fn is_table(self) -> bool {
        self.is_stock_price()
            || matches!(
                self,
                Self::Candles
                    | Self::BulkCandles
                    | Self::FundCandles
                    | Self::Chain
                    | Self::OptionQuotes
                    | Self::Earnings
            )
    }

    pub fn takes(self, parameter: &str) -> bool {
        let own: &[&str] = match self {
            Self::Quotes | Self::BulkQuotes => &["symbols", "extended", "52week", "candle"],
            Self::Prices => &["symbols", "extended"],
            Self::Candles => {
                &["from", "to", "date", "countback", "extended", "adjustsplits", "adjustdividends"]
            }
            Self::BulkCandles => {
                &["symbols", "snapshot", "date", "adjustsplits", "adjustdividends"]
            }
            Self::Chain => CHAIN_PARAMETERS,
            Self::Expirations => &["strike", "date"],
            Self::Strikes => &["expiration", "date"],
            Self::Lookup => &[],
            Self::Earnings
            | Self::News
            | Self::OptionQuotes
            | Self::FundCandles
            | Self::MarketStatus => WINDOW,
            Self::User | Self::Status | Self::Headers | Self::Other => return false,
        };
        own.contains(&parameter) || UNIVERSAL.contains(&parameter)
    }

    /// The documented columns, in order, of the endpoints whose rows are shared.
    pub fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Quotes | Self::BulkQuotes => QUOTE_COLUMNS,
            Self::Prices => &["symbol", "mid", "change", "changepct", "updated"],
            Self::Candles => &["t", "o", "h", "l", "c", "v"],
            Self::BulkCandles => &["symbol", "o", "h", "l", "c", "v", "t"],
            Self::Chain | Self::OptionQuotes => CONTRACT_COLUMNS,
            _ => &[],
        }
    }
}

impl<'a> Route<'a> {
    pub fn of(path: &'a str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        let bare = |endpoint, regular| Self { endpoint, resolution: None, subject: "", regular };
        let Some(below) = path.strip_prefix("/v1/") else {
            let utility =
                path.strip_prefix('/').and_then(Endpoint::labelled).filter(|it| it.is_utility());
            return utility.map_or(bare(Endpoint::Other, false), |endpoint| bare(endpoint, true));
        };
        let found = ALL[..Endpoint::User as usize].iter().find_map(|endpoint| {
            let rest = below.strip_prefix(endpoint.label())?;
            Some((*endpoint, if rest.is_empty() { rest } else { rest.strip_prefix('/')? }))
        });
        let Some((endpoint, rest)) = found else { return bare(Endpoint::Other, false) };
        let (resolution, subject) = match endpoint {
            Endpoint::Candles | Endpoint::FundCandles | Endpoint::BulkCandles => {
                let (resolution, subject) = rest.split_once('/').unwrap_or((rest, ""));
                (Resolution::parse(resolution), subject)
            }
            _ => (None, rest),
        };
        let regular = !path.ends_with('/')
            && match endpoint {
                Endpoint::Quotes | Endpoint::Prices => subject.is_empty() || is_symbol(subject),
                Endpoint::BulkQuotes | Endpoint::MarketStatus => subject.is_empty(),
                Endpoint::BulkCandles => {
                    resolution == Some(Resolution::DAILY) && subject.is_empty()
                }
                Endpoint::Candles | Endpoint::FundCandles => {
                    resolution.is_some() && is_symbol(subject)
                }
                Endpoint::OptionQuotes => option_root(subject).is_some(),
                Endpoint::Lookup => !subject.is_empty(),
                _ => is_symbol(subject),
            };
        Self { endpoint, resolution, subject, regular }
    }

    /// The stock or index that this path is about.
    pub fn underlying(&self) -> &'a str {
        match self.endpoint {
            Endpoint::OptionQuotes => option_root(self.subject).unwrap_or(self.subject),
            _ => self.subject,
        }
    }
}

/// A US ticker, with or without a share class. Other suffixes name exchanges with other hours.
pub fn is_symbol(text: &str) -> bool {
    let ticker = match text.as_bytes() {
        [ticker @ .., b'.', class] if b"ABCUW".contains(&class.to_ascii_uppercase()) => ticker,
        ticker => ticker,
    };
    ticker.len() <= 10
        && ticker.first().is_some_and(u8::is_ascii_alphabetic)
        && ticker.iter().all(u8::is_ascii_alphanumeric)
}

/// `SPY` of `SPY271217C00500000`.
fn option_root(contract: &str) -> Option<&str> {
    let (root, terms) = contract.split_at_checked(contract.len().checked_sub(15)?)?;
    let fits = |(n, byte): (usize, u8)| {
        if n == 6 { b"CPcp".contains(&byte) } else { byte.is_ascii_digit() }
    };
    (is_symbol(root) && terms.bytes().enumerate().all(fits)).then_some(root)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolution {
    count: u16,
    /// `H`, `D`, `W`, `M` or `Y`, or none for minutes.
    unit: Option<char>,
}

impl Resolution {
    pub const DAILY: Self = Self { count: 1, unit: Some('D') };

    fn parse(text: &str) -> Option<Self> {
        let words = [
            ("minutely", "1"),
            ("hourly", "H"),
            ("daily", "D"),
            ("weekly", "W"),
            ("monthly", "M"),
            ("yearly", "Y"),
        ];
        let text = words
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(text))
            .map_or(text, |(_, short)| short);
        let unit =
            text.chars().last().map(|c| c.to_ascii_uppercase()).filter(|c| "HDWMY".contains(*c));
        let digits = &text[..text.len() - usize::from(unit.is_some())];
        let count = match digits.bytes().next() {
            None if unit.is_some() => 1,
            Some(b'1'..=b'9') => digits.parse().ok().filter(|count| *count <= 1000)?,
            _ => return None,
        };
        Some(Self { count, unit })
    }

    /// The length of an intraday bar.
    pub fn minutes(self) -> Option<u16> {
        match self.unit {
            None => Some(self.count),
            Some('H') => Some(self.count * 60),
            Some(_) => None,
        }
    }

    pub fn is_weekly_or_longer(self) -> bool {
        matches!(self.unit, Some('W' | 'M' | 'Y'))
    }

    /// How many calendar days past its first a bar can reach. At 0, days are independent.
    pub fn overhang(self) -> i32 {
        let days = match self.unit {
            Some('D') if self.count > 1 => 5,
            Some('W') => 7,
            Some('M') => 31,
            Some('Y') => 366,
            _ => 0,
        };
        days * i32::from(self.count)
    }
}

impl fmt::Display for Resolution {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.count)?;
        self.unit.map_or(Ok(()), |unit| write!(out, "{unit}"))
    }
}
