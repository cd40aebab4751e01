// For each line of JSON on stdin, {panel, frames}, prints a line with the tables that Grafana would draw.
// @grafana/data transforms, formats and links. What Grafana's app hands to it is set up here.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(import.meta.url);
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

const TIME_RANGE = "from=now-6h&to=now";

// The library expects a browser.
globalThis.window = {};
globalThis.navigator ??= { languages: ["en-US"] };

grafana.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(grafana.standardTransformers))].map((transformer) => ({
    id: transformer.id,
    name: transformer.id,
    defaultOptions: transformer.defaultOptions,
    transformation: async () => transformer,
  })),
);

const fieldConfigRegistry = new grafana.FieldConfigOptionsRegistry(() =>
  Object.entries({
    unit: grafana.unitOverrideProcessor,
    links: grafana.dataLinksOverrideProcessor,
  }).map(([id, process]) => ({ id, name: id, path: id, process, shouldApply: () => true })),
);

function variable(name, { frame, field, rowIndex }) {
  if (name === "__url_time_range") return TIME_RANGE;
  if (name === "__value.raw") return field.values[rowIndex];
  if (name.startsWith("__data.fields.")) {
    const value = grafana.getFieldDisplayValuesProxy({ frame, rowIndex })[name.slice("__data.fields.".length)];
    if (value) return grafana.formattedValueToString(value);
  }
  throw new Error(`A link uses \${${name}}, which has no value.`);
}

function replaceVariables(text, scopedVars) {
  return text.replace(/\$\{(.*?)\}/g, (_, name) => variable(name, scopedVars.__dataContext.value));
}

function column(field, frame, frames) {
  return {
    title: grafana.getFieldDisplayName(field, frame, frames),
    cells: field.values.map((value) => grafana.formattedValueToString(field.display(value))),
    links: field.values.map((_, valueRowIndex) => field.getLinks({ valueRowIndex }).map((link) => link.href)),
  };
}

async function show({ panel, frames }) {
  const transformed = await lastValueFrom(
    grafana.transformDataFrame(panel.transformations ?? [], frames.map(grafana.createDataFrame)),
  );
  const shown = grafana.applyFieldOverrides({
    data: transformed,
    fieldConfig: { defaults: {}, overrides: [], ...panel.fieldConfig },
    fieldConfigRegistry,
    replaceVariables,
    theme: grafana.createTheme(),
    timeZone: "utc",
  });
  const tables = shown.map((frame) =>
    frame.fields.filter((field) => !field.config.custom?.hideFrom?.viz).map((field) => column(field, frame, shown)),
  );
  return { tables };
}

for await (const line of createInterface({ input: process.stdin })) {
  const answer = await show(JSON.parse(line)).catch((error) => ({ error: error.stack }));
  console.log(JSON.stringify(answer));
}
