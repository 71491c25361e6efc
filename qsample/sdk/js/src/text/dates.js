// Python's `strftime` in the C locale, so that a prompt does not depend on the machine's language.

const DAYS = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday".split(" ");
const MONTHS = "January February March April May June July August September October November December".split(" ");
const DAY_MILLISECONDS = 86_400_000;

export function strftime(format, date) {
  const [year, month, day, hour] = [date.getFullYear(), date.getMonth(), date.getDate(), date.getHours()];
  const padded = (number, width = 2, filler = "0") => String(number).padStart(width, filler);
  const fields = {
    "%a": DAYS[date.getDay()].slice(0, 3),
    "%A": DAYS[date.getDay()],
    "%b": MONTHS[month].slice(0, 3),
    "%B": MONTHS[month],
    "%d": padded(day),
    "%-d": day,
    "%e": padded(day, 2, " "),
    "%H": padded(hour),
    "%I": padded(hour % 12 || 12),
    "%j": padded((Date.UTC(year, month, day) - Date.UTC(year, 0, 0)) / DAY_MILLISECONDS, 3),
    "%m": padded(month + 1),
    "%M": padded(date.getMinutes()),
    "%p": hour < 12 ? "AM" : "PM",
    "%S": padded(date.getSeconds()),
    "%y": padded(year % 100),
    "%Y": year,
    "%%": "%",
  };
  return format.replace(/%-?.?/gs, (code) => {
    if (!(code in fields)) throw new Error(`strftime_now has no code ${code} here`);
    return fields[code];
  });
}
