// The images in prompts and tool results. In a text, a mark with its digest stands for each.

const IMAGE_MARK = /<image:([0-9a-f]{32})>/g;

// By digest, each image's size and, if there was room for it, its thumbnail.
const images = new Map();
for (const dumps of runs.flatMap((run) => [run.rollouts, run.validation])) {
  for (const [digest, image] of Object.entries(dumps.images ?? {})) images.set(digest, { ...images.get(digest), ...image });
}

// A search must not find the digits of a digest.
const withoutImages = (text) => text.replace(IMAGE_MARK, (mark, digest) => (images.has(digest) ? " " : mark));

function thumbnail(digest) {
  const { size, jpeg } = images.get(digest), title = `${size} pixels, ${digest}`;
  if (!jpeg) return Object.assign(element("span", "no-thumbnail", `image, ${size}`), { title });
  return Object.assign(element("img", "thumbnail"), { src: `data:image/jpeg;base64,${jpeg}`, alt: `image, ${size}`, title });
}

// Like `highlighted`, with each image in its place. What only looks like a mark stays text.
function illustrated(className, text, pattern) {
  const node = element("div", className);
  text.split(IMAGE_MARK).forEach((part, index) => {
    if (index % 2 && images.has(part)) node.append(thumbnail(part));
    else node.append(...highlighted("", index % 2 ? `<image:${part}>` : part, pattern).childNodes);
  });
  return node;
}
