// The presets in ordinary words. They follow "Which preset" in docs/guide/threat-model.md.

import { store } from "./api.js";
import { createElement, formatSentence, setText, syncChildren } from "./dom.js";

const BUILTIN_TEXTS = {
  balanced: ["Balanced", "For most podcasts and videos."],
  transparent: ["Transparent", "The smallest change to the sound, and weaker protection."],
  strong: ["Strong", "For speech that will pass through calls or noise removal. May be heard, and is slow."],
  max: ["Max", "Also tries recognizers that it does not know, though it seldom stops them. May be heard, and is slow."],
  shifted: ["Shifted", "You sound like a slightly different person. For when you do not know the cloner."],
  live: ["Your guard", "Made for your own voice. Fast, and easier to hear."],
  broadcast: ["Broadcast", "Covers whoever speaks, about 4 seconds late. Needs no guard."],
  disguise: ["Disguise", "Changes your pitch and tone, which an attacker can partly undo. Needs no guard."],
};

export const getPreset = (name) => store.settings.presets.find((preset) => preset.name === name);

function getTexts(name) {
  const preset = getPreset(name);
  return (preset.is_builtin && BUILTIN_TEXTS[name]) || [name, formatSentence(preset.description)];
}

export const getPresetLabel = (name) => getTexts(name)[0];
export const getPresetDescription = (name) => getTexts(name)[1];

export function formatDownloadSize(name) {
  const megabytes = Math.round(getPreset(name).download_mb);
  return megabytes ? `downloads at least ${megabytes} MB` : "";
}

export const hasUsableProfile = () => store.settings.profile !== null && !store.settings.profile.error;

/** Return what is wrong with the saved profile, or "". */
export function formatProfileWarning() {
  const { error, encoders } = store.settings.profile ?? { encoders: [] };
  if (error) return formatSentence(error.replace("with `streamguard enroll`", "under “Your voice”"));
  const failedNames = encoders.filter((encoder) => !encoder.protected).map(({ name }) => name);
  return failedNames.length ? `In its test, your guard did not protect you against ${failedNames.join(", ")}.` : "";
}

export function listFilePresets() {
  return store.settings.presets.filter(
    (preset) => preset.supports_files && (hasUsableProfile() || !preset.needs_profile),
  );
}

export function renderPresetOptions(select, presets) {
  syncChildren(select, presets, {
    getKey: (preset) => preset.name,
    create: (preset) => createElement("option", { value: preset.name }, getPresetLabel(preset.name)),
  });
}

export function renderPresetHint(select, hint) {
  const downloadSize = formatDownloadSize(select.value);
  setText(hint, getPresetDescription(select.value) + (downloadSize && ` The first use ${downloadSize}.`));
}
