// Time the same requests on the page and on qsample 0.2's, in turns, from the click to the last token.
// Reads {playwright, chromium, timeout, current, released, prompts, tokens} from standard input.
import { json } from "node:stream/consumers";
import { launch } from "./chromium.mjs";

const job = await json(process.stdin);
const browser = await launch(job);

async function open(url, { box, button, ids, prepare }) {
  const page = await browser.newPage();
  page.setDefaultTimeout(job.timeout * 1000);
  await page.goto(url);
  await page.waitForSelector(`${button}:enabled`);
  await prepare?.(page);
  await page.fill("#seed", "7");
  await page.fill("#max_tokens", String(job.tokens));
  return async (prompt) => {
    await page.fill(box, prompt);
    const seconds = await page.$eval(button, async (element) => {
      const start = performance.now();
      element.click();
      await new Promise((resolve) => new MutationObserver(resolve).observe(element, { attributes: true }));
      return (performance.now() - start) / 1000;
    });
    return { seconds, ids: await page.textContent(ids) };
  };
}

try {
  const prepare = (page) => page.uncheck("#template");
  const pages = Object.entries({
    current: await open(job.current, { box: "#message", button: "#send", ids: "article:last-child .ids", prepare }),
    released: await open(job.released, { box: "#prompt", button: "#generate", ids: "#ids" }),
  });
  const rounds = [];
  for (const prompt of job.prompts) {
    const round = {};
    for (const [name, run] of pages.reverse()) round[name] = await run(prompt);
    rounds.push(round);
  }
  console.log(JSON.stringify(rounds));
} finally {
  await browser.close();
}
