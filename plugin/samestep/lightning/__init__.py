"""The Lightning hook. It has no public names: `import samestep` puts it in place."""
