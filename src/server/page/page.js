"use strict";

const byId = (id) => document.getElementById(id);
let key = "";
let asking = null;

// Every text from the server goes in through textContent, and so stays text.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${route}`, { ...options, headers });
  byId("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const boxes = () => [...byId("models").querySelectorAll("input")];
const chosen = () => boxes().filter((box) => box.checked).map((box) => box.value);

function filterModels() {
  const wanted = byId("filter").value.toLowerCase();
  for (const box of boxes()) {
    box.parentElement.hidden = !box.checked && !box.value.toLowerCase().includes(wanted);
  }
}

function showModels(models) {
  const names = models.map((model) => model.id);
  if (JSON.stringify(names) === JSON.stringify(boxes().map((box) => box.value))) return;
  const checked = boxes().length ? chosen() : names.slice(0, 2);
  byId("models").replaceChildren();
  for (const { id, parent } of models) {
    const label = add(byId("models"), "label");
    Object.assign(add(label, "input"), { type: "checkbox", value: id, checked: checked.includes(id) });
    label.append(parent ? ` ${id}` : ` ${id} (base)`);
  }
  filterModels();
}

function showSlots(slots) {
  byId("pool").hidden = slots.length === 0;
  byId("slots").replaceChildren();
  slots.forEach((slot, index) => {
    const row = add(byId("slots"), "tr");
    const state = slot.pinned ? `${slot.state}, pinned` : slot.state;
    for (const cell of [index, state, slot.name, slot.rank, slot.requests]) add(row, "td", cell ?? "");
  });
}

async function refresh() {
  try {
    showModels((await (await call("models")).json()).data);
    showSlots((await (await call("lora_slots")).json()).data);
    byId("problem").textContent = "";
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

async function answer(model, signal) {
  const card = add(byId("answers"), "article");
  add(card, "h2", model);
  const [reasoning, content, summary] = ["reasoning", "content", "summary"].map((part) => add(card, "p", "", part));
  const body = JSON.stringify({
    model,
    messages: [{ role: "user", content: byId("prompt").value }],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const start = performance.now();
  let ending = "";
  summary.textContent = "Answering…";
  try {
    for await (const chunk of chunksOf(await call("chat/completions", { method: "POST", body, signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      for (const { delta, finish_reason: finish } of chunk.choices) {
        reasoning.textContent += delta.reasoning_content ?? "";
        content.textContent += delta.content ?? "";
        if (finish === "length") ending = ", cut short";
      }
      if (!chunk.usage) continue;
      const seconds = ((performance.now() - start) / 1000).toFixed(1);
      summary.textContent = `${chunk.usage.completion_tokens} tokens in ${seconds} s${ending}`;
    }
  } catch (error) {
    summary.textContent = signal.aborted ? "Stopped" : error.message;
    summary.classList.toggle("failed", !signal.aborted);
  }
}

byId("question").addEventListener("submit", async (event) => {
  event.preventDefault();
  asking = new AbortController();
  byId("answers").replaceChildren();
  if (chosen().length === 0) add(byId("answers"), "p", "Choose at least one model.");
  [byId("ask").disabled, byId("stop").disabled] = [true, false];
  await Promise.all(chosen().map((model) => answer(model, asking.signal)));
  [byId("ask").disabled, byId("stop").disabled] = [false, true];
  refresh();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  refresh();
});
byId("stop").addEventListener("click", () => asking.abort());
byId("filter").addEventListener("input", filterModels);
setInterval(() => document.hidden || !byId("login").hidden || refresh(), 2000);
refresh();
