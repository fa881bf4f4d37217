"""The products that the cube unit computes, in the layouts that it takes."""
