"""The build machinery: driver, cache, lowering, linking, audits and packaging."""
