// Use the example page as a person would, and print what it showed after each request.
// Reads {playwright, chromium, visits: [{url, requests: [{fields, stop, screenshot}]}]} from standard input.
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

const job = await json(process.stdin);
const { chromium } = createRequire(import.meta.url)(job.playwright);
const browser = await chromium.launch({
  executablePath: job.chromium,
  args: [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
  ],
});

const read = (page) =>
  page.evaluate(() => {
    const text = (id) => document.getElementById(id).textContent;
    const ids = text("ids").split(" ").filter(Boolean).map(Number);
    return { ids, text: text("text"), error: text("error"), status: text("status"), streamed: window.streamed.splice(0) };
  });

async function visit({ url, requests }) {
  const page = await browser.newPage({ viewport: { width: 960, height: 720 } });
  page.setDefaultTimeout(120_000);
  await page.goto(url);
  await page.evaluate(() => {
    const text = document.getElementById("text");
    window.streamed = [];
    new MutationObserver(() => window.streamed.push(text.textContent)).observe(text, { childList: true });
  });
  await page.waitForSelector("#generate:enabled, #error:not(:empty)");
  const shown = [await read(page)];
  const initial = await page.$$eval("input", (inputs) => inputs.map((input) => [input.id, input.value]));
  for (const { fields, stop, screenshot } of shown[0].error ? [] : requests) {
    const values = { ...Object.fromEntries(initial), ...fields };
    await page.evaluate((values) => {
      for (const [id, value] of Object.entries(values)) document.getElementById(id).value = value;
    }, values);
    if (stop) {
      // From inside the page, so that the click lands on the first token however fast the model is.
      await page.evaluate(() => {
        const click = () => document.getElementById("ids").textContent && document.getElementById("stop").click();
        window.stopper = new MutationObserver(click);
        window.stopper.observe(document.getElementById("ids"), { childList: true });
      });
    }
    await page.click("#generate");
    await page.waitForSelector("#generate:enabled");
    await page.evaluate(() => window.stopper?.disconnect());
    shown.push(await read(page));
    if (screenshot) await page.screenshot({ path: screenshot, fullPage: true });
  }
  await page.close();
  return shown;
}

try {
  const results = [];
  for (const each of job.visits) results.push(await visit(each));
  console.log(JSON.stringify(results));
} finally {
  await browser.close();
}
