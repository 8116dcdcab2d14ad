const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const FILLED_COLOUR = [86, 180, 233];
let newest = 0;

async function pixels(layer, index) {
  const image = new Image();
  image.src = data.layers[layer][index];
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height);
}

function paint(id, codes, overlay, tint) {
  const [low, high] = data.windows[byId("window").value];
  const greys = data.hu.map((hu) => Math.min(255, Math.max(0, (255 * (hu - low)) / (high - low))));
  const result = new ImageData(codes.width, codes.height);
  for (let at = 0; at < codes.data.length; at += 4) {
    const grey = greys[codes.data[at]];
    const [colour, alpha] = overlay ? tint(overlay.data[at]) : [FILLED_COLOUR, 0];
    for (let channel = 0; channel < 3; channel++) {
      result.data[at + channel] = grey + alpha * (colour[channel] - grey);
    }
    result.data[at + 3] = 255;
  }
  Object.assign(byId(id), { width: codes.width, height: codes.height });
  byId(id).getContext("2d").putImageData(result, 0, 0);
}

function label(choice) {
  const caption = byId("both-label");
  caption.textContent = { error: "Predicted error: 0 ", filled: "Filled from the planning CT", none: "sCT" }[choice];
  if (choice === "error") {
    const stops = data.colours.filter((_, code) => code % 15 === 0).map((colour) => `rgb(${colour})`);
    const scale = Object.assign(document.createElement("span"), { className: "scale" });
    scale.style.background = `linear-gradient(to right, ${stops})`;
    caption.append(scale, ` ${data.error_hu} HU`);
  }
}

async function show() {
  const turn = ++newest;
  const index = byId("slice").valueAsNumber;
  const choice = byId("overlay").value;
  const layers = ["scan", "sct", choice].map((name) => data.layers[name] && pixels(name, index));
  const [scan, sct, overlay] = await Promise.all(layers);
  if (turn !== newest) return; // the user has scrolled on
  const tint =
    choice === "error"
      ? (code) => [data.colours[code], Math.min(0.85, code / 60)]
      : (code) => [FILLED_COLOUR, code > 127 ? 0.5 : 0];
  paint("scan", scan);
  paint("sct", sct);
  paint("both", sct, overlay, tint);
  label(choice);
  byId("caption").textContent = data.captions[index];
}

for (const id of ["slice", "window", "overlay"]) byId(id).addEventListener("input", show);
byId("panels").addEventListener("wheel", (event) => {
  event.preventDefault();
  byId("slice").valueAsNumber -= Math.sign(event.deltaY);
  show();
});
show();
