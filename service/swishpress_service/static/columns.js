// Reads a dataset's column names in the browser, because the API never parses an upload.
// The names only populate the column pickers. The worker parses the file independently.
const SAMPLE_BYTE_COUNT = 2 ** 19;
const SAMPLE_ROW_COUNT = 30;
const NUMBER_PATTERN = /^([-+−]?(\d[\d.,'\xa0]*|[.,]\d+)(e[-+]?\d+)?|true|false|nan|[-+]?inf)$/i;
// The names that pandas gives to a saved row index.
const INDEX_COLUMN_PATTERN = /^(Unnamed: 0(\.\d+)?|__index_level_\d+__)$/;
// In priority order: a comma or a space is more likely than the others to occur inside a cell.
const DELIMITERS = "\t;|, ";
const ENCODING_BY_BYTE_ORDER_MARK = { "\xff\xfe": "utf-16le", "\xfe\xff": "utf-16be" };
// Field types of Thrift's compact protocol. Types 1 and 2 are the booleans, which have no payload.
const THRIFT_TYPE = { booleanFalse: 2, binary: 8, struct: 12 };

const readBytes = async (blob) => new Uint8Array(await blob.arrayBuffer());
const decodeLatin1 = (bytes) => new TextDecoder("latin1").decode(bytes);
const decodeUtf8 = (bytes) => new TextDecoder().decode(bytes);

// Returns an empty array if the file's format is unsupported or the file is corrupt.
export async function readColumnNames(file) {
  try {
    const names = await readNamesByFormat(file);
    return [...new Set(names)].filter((name) => name && !INDEX_COLUMN_PATTERN.test(name));
  } catch {
    return [];
  }
}

async function readNamesByFormat(file) {
  const sample = await readBytes(file.slice(0, SAMPLE_BYTE_COUNT));
  const magicNumber = decodeLatin1(sample.subarray(0, 4));
  if (magicNumber === "PAR1") return readParquetColumnNames(file);
  if (magicNumber === "PK\x03\x04") return readNpzArrayNames(file);
  const isGzip = sample[0] === 0x1f && sample[1] === 0x8b;
  const text = decodeText(isGzip ? await decompressSample(file) : sample);
  if (/^\s*\{\s*"/.test(text)) return listJsonKeys(JSON.parse(text.trim().split("\n", 1)[0]));
  return parseDelimitedColumnNames(text);
}

// The keys of a nested object are listed as "outer.inner".
function listJsonKeys(record) {
  return Object.entries(record).flatMap(([key, value]) => {
    const isObject = typeof value === "object" && value !== null && !Array.isArray(value);
    return isObject ? listJsonKeys(value).map((innerKey) => `${key}.${innerKey}`) : [key];
  });
}

async function decompressSample(file) {
  const reader = file.stream().pipeThrough(new DecompressionStream("gzip")).getReader();
  const chunks = [];
  let byteCount = 0;
  while (byteCount < SAMPLE_BYTE_COUNT) {
    const { value: chunk, done } = await reader.read();
    if (done) break;
    chunks.push(chunk);
    byteCount += chunk.length;
  }
  await reader.cancel();
  return readBytes(new Blob(chunks));
}

// Excel saves text as UTF-8, as UTF-16 with a byte order mark, or as Windows-1252.
function decodeText(bytes) {
  const encoding = ENCODING_BY_BYTE_ORDER_MARK[decodeLatin1(bytes.subarray(0, 2))] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes, { stream: true });
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

function parseRows(text, delimiter) {
  const cellPattern = new RegExp(`(?:"((?:[^"]|"")*)"|([^${delimiter}\r\n]*))([${delimiter}]|\r\n?|\n|$)`, "gy");
  const rows = [[]];
  for (const [, quotedCell, unquotedCell, terminator] of text.matchAll(cellPattern)) {
    rows.at(-1).push((quotedCell?.replaceAll('""', '"') ?? unquotedCell).trim());
    if (terminator === delimiter) continue;
    if (rows.length === SAMPLE_ROW_COUNT) break;
    rows.push([]);
  }
  return rows.filter((row) => row.some(Boolean));
}

const countNumericCells = (row) => row.filter((cell) => NUMBER_PATTERN.test(cell)).length;

// Returns the header row, or the 1-based column numbers if the table has no header.
function parseDelimitedColumnNames(text) {
  if (text.includes("\0")) return [];
  for (const delimiter of DELIMITERS) {
    const rows = parseRows(text.replace(/^# */, ""), delimiter);
    const medianWidth = rows.map((row) => row.length).sort((a, b) => a - b)[Math.floor(rows.length / 2)];
    const completeRows = rows.filter((row) => row.length === medianWidth);
    if (!(medianWidth > 1 && completeRows.some(countNumericCells))) continue;
    // Skip title lines above the table, in which at least half of the cells are empty.
    const firstRow = completeRows.find((row) => 2 * row.filter(Boolean).length > medianWidth) ?? completeRows[0];
    const isTextHeader = 2 * countNumericCells(firstRow) <= countNumericCells(completeRows.at(-1));
    // pandas names the columns of an unlabelled array 0, 1, 2, ...
    const isPandasDefaultHeader = firstRow.filter(Boolean).slice(0, 3).join() === "0,1,2";
    return isTextHeader || isPandasDefaultHeader ? firstRow : firstRow.map((_, index) => String(index + 1));
  }
  return [];
}

// Scans the zip's central directory at the end of the file. Each entry has a 46-byte header, followed by its name.
async function readNpzArrayNames(file) {
  const tail = await readBytes(file.slice(-SAMPLE_BYTE_COUNT));
  const entries = decodeLatin1(tail).matchAll(/PK\x01\x02.{42}([^\0-\x1f]+?)\.npy/dgs);
  return [...entries].map((entry) => decodeUtf8(tail.subarray(...entry.indices[1])));
}

// Parses the footer, which uses Thrift's compact protocol: a version, then the schema tree in depth-first order.
async function readParquetColumnNames(file) {
  const footerLength = new DataView(await file.slice(-8).arrayBuffer()).getUint32(0, true);
  const footer = await readBytes(file.slice(-8 - footerLength, -8));
  // Start after the version field (2 bytes) and the schema field's header (1 byte).
  let offset = 3;

  const readByte = () => footer[offset++];
  function readVarint() {
    const byte = readByte();
    return byte & 0x80 ? (byte & 0x7f) + 128 * readVarint() : byte;
  }
  // Zigzag encoding stores a non-negative integer as twice its value.
  const readInteger = () => readVarint() / 2;
  function readString() {
    const length = readVarint();
    offset += length;
    return decodeUtf8(footer.subarray(offset - length, offset));
  }
  function readValue(type) {
    if (type === THRIFT_TYPE.struct) return readStruct();
    if (type === THRIFT_TYPE.binary) return readString();
    return type > THRIFT_TYPE.booleanFalse ? readInteger() : null;
  }
  function readStruct() {
    const fields = {};
    let fieldId = 0;
    for (let header = readByte(); header; header = readByte()) {
      const fieldIdDelta = header >> 4;
      fieldId = fieldIdDelta ? fieldId + fieldIdDelta : readInteger();
      fields[fieldId] = readValue(header & 0x0f);
    }
    return fields;
  }
  function readSchemaElement() {
    const { 4: name, 5: childCount = 0 } = readStruct();
    return { name, children: Array.from({ length: Math.min(childCount, footer.length - offset) }, readSchemaElement) };
  }

  // A list header with size 15 is followed by the actual size.
  const listSize = readByte() >> 4;
  if (listSize === 15) readVarint();
  return readSchemaElement().children.map((column) => column.name);
}
