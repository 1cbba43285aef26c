// The neutral colours are mixed from the page's text and background colours, to follow any theme.
export const STYLE = `
:host {
  --ink: var(--input-text, CanvasText);
  --paper: var(--comfy-menu-bg, Canvas);
  --soft: color-mix(in srgb, var(--ink) 68%, var(--paper));
  --line: color-mix(in srgb, var(--ink) 16%, var(--paper));
  --tile: color-mix(in srgb, var(--ink) 6%, var(--paper));
  --kept: color-mix(in srgb, var(--ink) 24%, var(--paper));
  display: block;
  font: 12px/1.4 Inter, system-ui, sans-serif;
}
* { box-sizing: border-box; margin: 0; min-width: 0; }
.panel { display: grid; gap: 1em; align-content: start; padding: 1em; min-height: 100%;
  color: var(--ink); background: var(--paper); border-radius: 6px; overflow-wrap: anywhere; user-select: text; }
.plain { white-space: pre-wrap; font-family: ui-monospace, monospace; font-size: 11px; padding: .8em; }
h1 { font-size: 1.1em; } h2 { font-size: 1em; flex: 1; }
h3 { font-size: .92em; font-weight: 600; margin: .7em 0 .2em; }
.quiet, dt, .kind, .legend, footer, .hover span, .figure small { color: var(--soft); }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(9em, 1fr)); gap: .5em; }
.figure { display: grid; align-content: start; padding: .5em .8em; background: var(--tile); border-radius: 6px; }
.figure b { font-size: 1.45em; }
.figure small { font-size: .92em; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2em 1em; }
.notes { display: grid; gap: .4em; }
.note { padding: .4em .7em; border-left: 3px solid #3d8bd9; background: var(--tile); border-radius: 0 4px 4px 0; }
.note.warning { border-color: #e8943a; }
.note b { display: block; font-weight: 600; }
.note.outcome:not(.warning) { border-color: #43a567; }
.error { padding: .6em 1em; color: var(--ink); background: color-mix(in srgb, #dc5a4d 35%, var(--paper));
  overflow-wrap: anywhere; user-select: text; }
.advice { gap: .5em; padding: .7em; }
.advice td, .advice th { padding-block: .1em; }
.advice td:not(.number), .advice th { white-space: normal; overflow-wrap: normal; }
.advice .name { width: auto; }
.stale { opacity: .6; }
.choice { cursor: pointer; }
.choice:hover { background: var(--tile); }
.choice.chosen { background: color-mix(in srgb, #3d8bd9 30%, var(--paper)); }
.choice button.choose { padding: 0; border: 0; background: none; }
.bad { color: color-mix(in srgb, #dc5a4d 75%, var(--ink)); }
button.use { border-color: #3d8bd9; }
.obstacle { margin-top: .4em; }
.old { position: sticky; top: 0; z-index: 3; padding: .4em 1em; color: var(--ink);
  background: color-mix(in srgb, #e8943a 35%, var(--paper)); }
.old + .panel > :is(.outcome, .figures) { opacity: .6; }
.folded { display: grid; gap: 1em; margin-top: .6em; }
.remedy { display: block; }
.outcome { display: grid; gap: .3em; }
header, footer { display: flex; align-items: center; gap: .3em; }
footer { justify-content: space-between; margin-top: .4em; }
button, input, select, textarea { font: inherit; color: inherit; background: var(--tile); border: 1px solid var(--line);
  border-radius: 4px; padding: .1em .6em; }
button { cursor: pointer; white-space: nowrap; }
button:hover, button[aria-pressed=true] { background: var(--line); border-color: var(--soft); }
button:disabled { cursor: default; color: var(--soft); background: none; border-color: transparent; }
.legend { display: flex; flex-wrap: wrap; gap: .2em 1em; margin-top: .3em; font-size: .92em; }
.swatch { display: inline-flex; align-items: center; gap: .4em; }
.swatch i { width: .9em; height: .9em; border-radius: 2px; }
.swatch .ramp { width: 7em; }
.grid { display: grid; grid-template-columns: min(30%, 14em) repeat(var(--columns), minmax(0, 3em)); gap: 1px; }
.kind { font-size: .85em; line-height: 1.25; padding-right: .5em; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.cell { border-radius: 2px; cursor: pointer; }
.cell:hover { outline: 2px solid var(--ink); z-index: 1; }
.hover { position: sticky; bottom: 0; z-index: 2; display: grid; align-content: center; min-height: 3.6em;
  margin-top: .5em; padding: .3em .7em; background: var(--tile); border-radius: 4px; pointer-events: none; }
.figures:empty { display: none; }
.chart { display: block; width: 100%; font-size: 10px; fill: var(--soft); }
.chart line { stroke: var(--line); }
.chart polyline { fill: none; stroke: #2f78c4; stroke-dasharray: 4 3; }
.point { fill: var(--ink); }
.point circle { fill: var(--paper); stroke: var(--soft); }
.point.best { fill: white; font-weight: 600; }
.point.best circle { fill: #2f78c4; stroke: var(--paper); }
.pictures { display: grid; grid-template-columns: repeat(auto-fit, minmax(9em, 1fr)); gap: .5em; margin: .5em 0; }
.pictures figure { margin: 0; overflow-wrap: anywhere; }
.pictures img { display: block; width: 100%; border-radius: 4px; }
.proof { grid-template-columns: repeat(auto-fit, minmax(9em, 20em)); justify-content: center; }
.joined td { border: 0; padding-top: .5em; }
.details td { white-space: normal; padding-bottom: .5em; }
.details .note, .details .tick { margin-top: .3em; }
.window { display: grid; grid-template-rows: auto 1fr auto; max-height: calc(100vh - 76px); font-size: 13px;
  color: var(--ink); background: var(--paper); }
.window > header, .window > footer { justify-content: space-between; gap: 1em; margin: 0; padding: .7em 1em; background: var(--tile); }
.window > footer:empty { display: none; }
.window .body { overflow: auto; min-height: 0; gap: .7em; }
.window button { padding: .3em .9em; }
button.main { flex: none; color: white; background: #2f78c4; border-color: #2f78c4; font-weight: 600; }
button.main:disabled { color: var(--soft); background: var(--line); border-color: var(--line); }
.fields { display: grid; grid-template-columns: repeat(3, 1fr); gap: .5em; }
.fields input, textarea, progress { width: 100%; }
.ticks { display: grid; gap: .2em; }
.tick { display: flex; align-items: baseline; gap: .5em; cursor: pointer; }
summary { cursor: pointer; }
tr.best { font-weight: 600; }
table { width: 100%; border-collapse: collapse; margin-top: .3em; }
th, td { padding: .2em .4em; text-align: left; border-bottom: 1px solid var(--line); white-space: nowrap; }
.words { white-space: normal; }
.models td { vertical-align: top; min-width: 7em; }
.name { width: 100%; white-space: normal; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
button.sort { padding: 0; border: 0; background: none; color: var(--soft); }
[aria-sort] button.sort { color: var(--ink); font-weight: 600; }
[aria-sort=descending] .sort::after { content: " ↓"; }
[aria-sort=ascending] .sort::after { content: " ↑"; }
`;
