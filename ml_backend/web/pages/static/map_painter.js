// Draws the map on a 2D canvas, which needs no GPU. Coordinates are CSS pixels.
const MAX_SMOOTH_POINTS = 6000; // Paths are too slow for more, so those are written as pixels.
const MAX_LABELS = 30;
const MAX_LABEL_LENGTH = 28;
const FADED_ALPHA = 0.16;
const TILE_SIDE = 56;
const MAX_CACHED_THUMBNAILS = 2000;

/** Return "#rrggbb" with `alpha` as one pixel of ImageData, in the machine's byte order. */
function packColor(color, alpha) {
  const channels = [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16));
  return new Uint32Array(Uint8Array.of(...channels, 255 * alpha).buffer)[0];
}

export class MapPainter {
  #context;
  #imageData;
  #thumbnails = new Map();

  /** `getThumbnailUrl` takes an image id. `requestDraw` is called when a thumbnail has loaded. */
  constructor(canvas, getThumbnailUrl, requestDraw) {
    Object.assign(this, { canvas, getThumbnailUrl, requestDraw });
    this.#context = canvas.getContext("2d");
  }

  /** Size the canvas for the screen's resolution, and clear it. */
  startFrame() {
    const { canvas } = this;
    const width = Math.max(Math.round(canvas.clientWidth * devicePixelRatio), 1);
    const height = Math.max(Math.round(canvas.clientHeight * devicePixelRatio), 1);
    if (this.#imageData?.width !== width || this.#imageData.height !== height) {
      Object.assign(canvas, { width, height });
      this.#imageData = new ImageData(width, height);
    }
    this.#context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    this.#context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  }

  /** Draw the points `indices` of `map`. Those outside `mask`, if there is one, are faded. */
  drawPoints(map, { x, y, indices }, mask) {
    const spacing = Math.sqrt((this.canvas.clientWidth * this.canvas.clientHeight) / indices.length);
    const radius = Math.min(Math.max(spacing / 7, 0.9), 6);
    const layers = mask
      ? [[indices.filter((index) => !mask[index]), FADED_ALPHA], [indices.filter((index) => mask[index]), 1]]
      : [[indices, 1]];
    if (indices.length > MAX_SMOOTH_POINTS) return this.#writePixels(map, x, y, layers, radius);
    const context = this.#context;
    for (const [layer, alpha] of layers) {
      context.globalAlpha = 0.9 * alpha;
      for (const index of layer) {
        context.fillStyle = map.groups[map.group[index]].color;
        context.beginPath();
        context.arc(x[index], y[index], radius, 0, 2 * Math.PI);
        context.fill();
      }
    }
    context.globalAlpha = 1;
  }

  #writePixels(map, x, y, layers, radius) {
    const { width, height, data } = this.#imageData;
    const pixels = new Uint32Array(data.buffer).fill(0);
    const ratio = devicePixelRatio;
    const side = Math.round(2 * radius * ratio);
    const offsets = [];
    for (let row = 0; row < side; row++) {
      for (let column = 0; column < side; column++) {
        const isInDisc = Math.hypot(row - (side - 1) / 2, column - (side - 1) / 2) <= side / 2;
        if (isInDisc) offsets.push(row * width + column);
      }
    }
    for (const [layer, alpha] of layers) {
      const colors = Uint32Array.from(map.groups, ({ color }) => packColor(color, alpha));
      for (let position = 0; position < layer.length; position++) {
        const index = layer[position];
        const left = Math.round(x[index] * ratio - side / 2);
        const top = Math.round(y[index] * ratio - side / 2);
        if (left < 0 || top < 0 || left + side > width || top + side > height) continue;
        const start = top * width + left;
        const color = colors[map.group[index]];
        for (let pixel = 0; pixel < offsets.length; pixel++) pixels[start + offsets[pixel]] = color;
      }
    }
    this.#context.putImageData(this.#imageData, 0, 0);
  }

  /** Draw one thumbnail in each cell of a grid that moves with the map's `origin`. */
  drawThumbnails(map, { x, y, indices }, mask, origin, canLoad) {
    const context = this.#context;
    const occupied = new Set();
    context.fillStyle = getComputedStyle(this.canvas).getPropertyValue("--well");
    context.lineWidth = 2;
    for (const index of indices) {
      const column = Math.floor((x[index] - origin[0]) / TILE_SIDE);
      const row = Math.floor((y[index] - origin[1]) / TILE_SIDE);
      const cell = row * 2 ** 16 + column;
      if (occupied.has(cell)) continue;
      occupied.add(cell);
      const image = this.#getThumbnail(map.images[index], canLoad);
      const left = origin[0] + column * TILE_SIDE;
      const top = origin[1] + row * TILE_SIDE;
      context.globalAlpha = !mask || mask[index] ? 1 : 2 * FADED_ALPHA;
      context.strokeStyle = map.groups[map.group[index]].color;
      context.beginPath();
      context.roundRect(left + 2, top + 2, TILE_SIDE - 4, TILE_SIDE - 4, 5);
      context.fill();
      context.stroke();
      if (!image?.naturalWidth) continue;
      const scale = (TILE_SIDE - 8) / Math.max(image.naturalWidth, image.naturalHeight);
      const width = scale * image.naturalWidth;
      const height = scale * image.naturalHeight;
      context.drawImage(image, left + (TILE_SIDE - width) / 2, top + (TILE_SIDE - height) / 2, width, height);
    }
    context.globalAlpha = 1;
  }

  #getThumbnail(id, canLoad) {
    if (canLoad && !this.#thumbnails.has(id)) {
      if (this.#thumbnails.size >= MAX_CACHED_THUMBNAILS) this.#thumbnails.delete(this.#thumbnails.keys().next().value);
      this.#thumbnails.set(id, Object.assign(new Image(), { onload: this.requestDraw, src: this.getThumbnailUrl(id) }));
    }
    return this.#thumbnails.get(id);
  }

  /** Write each of `labels`, as {text, x, y}, unless it would overlap an earlier one. */
  drawLabels(labels) {
    const context = this.#context;
    const style = getComputedStyle(this.canvas);
    Object.assign(context, {
      font: `600 12px ${style.fontFamily}`,
      textAlign: "center",
      textBaseline: "middle",
      lineJoin: "round",
      lineWidth: 3.5,
      fillStyle: style.color,
      strokeStyle: style.getPropertyValue("--card"),
    });
    const drawn = [];
    const { clientWidth, clientHeight } = this.canvas;
    for (const { text, x: centre, y } of labels) {
      if (drawn.length === MAX_LABELS) break;
      if (centre < 0 || y < 0 || centre > clientWidth || y > clientHeight) continue;
      const shortened = text.length > MAX_LABEL_LENGTH ? `${text.slice(0, MAX_LABEL_LENGTH)}…` : text;
      const halfWidth = context.measureText(shortened).width / 2 + 6;
      const x = Math.min(Math.max(centre, halfWidth), clientWidth - halfWidth);
      if (drawn.some((other) => Math.abs(other.x - x) < other.halfWidth + halfWidth && Math.abs(other.y - y) < 22)) continue;
      drawn.push({ x, y, halfWidth });
      context.strokeText(shortened, x, y);
      context.fillText(shortened, x, y);
    }
  }

  /** Draw the outline of `polygon`, a list of [x, y]. */
  drawOutline(polygon) {
    const context = this.#context;
    context.strokeStyle = context.fillStyle = getComputedStyle(this.canvas).getPropertyValue("--accent");
    context.lineWidth = 1.5;
    context.beginPath();
    for (const vertex of polygon) context.lineTo(...vertex);
    context.closePath();
    context.stroke();
    context.globalAlpha = 0.1;
    context.fill();
    context.globalAlpha = 1;
  }
}
