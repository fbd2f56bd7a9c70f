#!/bin/sh
# Rebuilds the part of the PlayCanvas engine that an exported .html page embeds. Needs npm.
set -eu
templates=$(cd "$(dirname "$0")/../lpm_nerfstudio/export/templates" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
npm install --ignore-scripts --no-audit --no-fund playcanvas@2.24.3 esbuild@0.28.2
cat > entry.js <<'END'
export {
  AppBase, AppOptions, Asset, CameraComponentSystem, Color, Entity, FILLMODE_FILL_WINDOW, GSPLATDATA_LARGE,
  GSplatComponentSystem, GSplatHandler, RESOLUTION_AUTO, ScriptComponentSystem, TONEMAP_NONE, TextureHandler, Vec2, Vec3,
  WebglGraphicsDevice,
} from "playcanvas";
export { CameraControls } from "playcanvas/scripts/esm/camera-controls.mjs";
END
npx esbuild entry.js --bundle --minify --format=iife --global-name=pc '--external:node:*' --outfile=playcanvas.js
gzip -9n < playcanvas.js > "$templates/playcanvas.js.gz"
cp node_modules/playcanvas/LICENSE "$templates/playcanvas.LICENSE"
