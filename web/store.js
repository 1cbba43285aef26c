// The last results of the nodes, kept in the browser so that they survive a reload and stay out
// of the workflow. Where the browser allows no storage, these functions do nothing.

const STORE = "results";
const MOST_RESULTS = 60;
let database;

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function results(mode) {
  if (!database) {
    const opening = indexedDB.open("weightpress", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE).createIndex("time", "time");
    database = settled(opening);
  }
  return (await database).transaction(STORE, mode).objectStore(STORE);
}

export async function remember(key, result) {
  try {
    const store = await results("readwrite");
    await settled(store.put({ result, time: Date.now() }, key));
    const oldestFirst = await settled(store.index("time").getAllKeys());
    for (const old of oldestFirst.slice(0, -MOST_RESULTS)) store.delete(old);
  } catch {
    // The result is still shown until the page is closed.
  }
}

export async function recall(key) {
  try {
    return (await settled((await results("readonly")).get(key)))?.result;
  } catch {
    return undefined;
  }
}

export async function renameKeys(oldPrefix, newPrefix) {
  try {
    const store = await results("readwrite");
    const keys = await settled(store.getAllKeys());
    for (const key of keys.filter((key) => key.startsWith(oldPrefix))) {
      store.put(await settled(store.get(key)), newPrefix + key.slice(oldPrefix.length));
      store.delete(key);
    }
  } catch {
    // The results are still shown until the page is closed.
  }
}
